"""The GPU benchmark. Like the self-test, it needs neither the native library nor the command's own dependencies."""
