-- The files in lua/ share their locals, so they are checked joined, as Redis runs them.
std = "lua51"
read_globals = { "redis", "struct", "KEYS", "ARGV" }
max_line_length = 120
