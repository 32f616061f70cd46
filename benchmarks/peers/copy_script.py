"""Copy a folder's files to disk, and hash them. Usage: FOLDER OUT"""

import hashlib
import os
import shutil
import sys
from pathlib import Path

for path in Path(sys.argv[1]).iterdir():
    with Path(shutil.copy(path, sys.argv[2])).open("rb") as copy:
        print(hashlib.file_digest(copy, "sha256").hexdigest())
        os.fsync(copy.fileno())
