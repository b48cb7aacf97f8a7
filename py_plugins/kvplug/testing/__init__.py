"""Cases that every back end must pass. The test suite and `kvplug selftest` run the same ones."""
