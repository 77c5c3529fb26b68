-- The store's scripts run in Redis, whose Lua is 5.1. store/linker.py resolves `require` and `M`.
std = "lua51"
globals = {"M"}
read_globals = {"ARGV", "cjson", "redis"}
not_globals = {"dofile", "io", "loadfile", "module", "os", "package", "print"}
max_line_length = 120
