import sys

from hf_paged.cli import main

sys.exit(main())
