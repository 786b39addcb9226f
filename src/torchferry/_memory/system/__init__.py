"""What this package asks of Linux, macOS and Windows about memory."""

import sys

IS_LINUX = sys.platform == "linux"
IS_WINDOWS = sys.platform == "win32"
