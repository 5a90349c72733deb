#pragma once

/* Runs the tool that the arguments name and exits. Returns if they name none. */
void run_tool(int argc, char **argv);
