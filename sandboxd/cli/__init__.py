"""The programs: sandboxd, sandboxctl and labsweep. They parse, call and print."""
