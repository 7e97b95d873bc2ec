import os

# Set before any backend is imported, and inherited by subprocesses.
os.environ["SDL_VIDEODRIVER"] = "dummy"
