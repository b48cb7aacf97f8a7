"""`kvplug compare`: choosing its checks, running them through Polygraphy, and reporting them."""
