"""`kvplug serve`: OpenAI's routes over replicas of the runtime. The routes and the engine know nothing of Ray."""
