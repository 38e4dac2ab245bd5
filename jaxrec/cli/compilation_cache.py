"""JAX's persistent compilation cache, in a private directory."""

import os
import stat
import warnings
from contextlib import suppress

import platformdirs

MAX_ENTRIES = 2000  # JAX's own size limit would scan the directory at every compilation.


def enable_compilation_cache() -> None:
    """Sets JAX's environment variables, which avoids importing JAX and preserves the user's settings."""
    is_disabled = os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "").lower() in ("0", "false")
    # On multiple CPU devices, a cached program with collectives can crash (JAX 0.10.2).
    has_cpu_devices = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.environ.get("XLA_FLAGS", "")
    if is_disabled or has_cpu_devices or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    # An entry truncated by a crash or a full disk only causes a recompilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    directory = platformdirs.user_cache_path("jaxrec") / "compiled"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.lstat()
    except OSError:
        return
    # Cache entries are executed, so no other user may have write access.
    if os.name == "posix" and (status.st_uid, status.st_mode) == (os.getuid(), stat.S_IFDIR | 0o700):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        with suppress(OSError):  # Another process may be evicting concurrently.
            if len(entries := list(directory.glob("*-cache"))) > MAX_ENTRIES:
                for entry in sorted(entries, key=os.path.getmtime)[: -MAX_ENTRIES // 2]:
                    entry.unlink()
