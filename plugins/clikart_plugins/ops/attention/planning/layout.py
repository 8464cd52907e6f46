"""A work list's int32 words. `csrc/args.cuh` declares the same structures and explains them.

header | each worker's first item | all items | members of shared prefixes | each token's owner
"""

# The header and the items are padded to multiples of 16 bytes.
HEADER_WORDS = 4
TOKENS, OWNERS, ITEMS = range(3)  # Only the host reads the last.

ITEM_WORDS = 16
SEQUENCE, FIRST_ROW, ROWS, KEY_BEGIN, KEY_END, FRESH_TOKEN = range(6)
MEMBERS, PART, PARTS, SLOT, NEXT, KEY_OFFSET, FIRST_TOKEN, FIRST_POSITION = range(6, 14)

MEMBER_WORDS = 4

DECODE_ROWS = 16  # up to here an item takes the tile whose warps split the keys
KEY_ALIGNMENT = 16  # an item's first tile starts at a multiple of this
