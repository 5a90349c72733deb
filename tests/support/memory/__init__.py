"""The in-memory backend: the real engine, launcher client and guest link, over guests that are objects."""
