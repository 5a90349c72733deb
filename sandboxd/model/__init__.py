"""Plain data shared by the daemon and its clients. These types are also the HTTP API's bodies.

Times are seconds, moments are Unix time, and sizes are bytes.
"""
