"""The process and its cluster: console output, environment variables, the Ray connection and its resources."""
