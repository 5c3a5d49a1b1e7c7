"""Limits on input files. Each is above what real datasets need, and larger input is rejected."""

MAX_IMAGE_PIXELS = 250_000_000  # the largest phone sensors give 200 million
MAX_IMAGE_BYTES = 2 * 2**30
MAX_JSON_BYTES = 2 * 2**30  # COCO's training file has 450 MB
MAX_XML_BYTES = 512 * 2**20
MAX_TEXT_BYTES = 256 * 2**20  # label files and lists of images
MAX_YAML_BYTES = 2**20
MAX_DEPTH = 64  # of directories, and of XML elements
MAX_ZIP_FILES = 5_000_000
MAX_ZIP_RATIO = 100  # images barely compress, and text by about 20 times
ZIP_RATIO_FLOOR_BYTES = 256 * 2**20  # the ratio is not checked below this extracted size
