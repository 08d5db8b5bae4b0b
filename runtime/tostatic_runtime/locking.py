"""The one lock under which programs are captured, differentiated and compiled. Running one needs no lock."""

import threading

from .system import around_fork

compiler_lock = threading.RLock()

# A fork waits for the work in hand, so a child inherits neither half of it nor a lock that nobody will release.
around_fork(before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=compiler_lock.release)
