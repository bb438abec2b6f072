"""The limits on a request that no flag changes. Each is far above ordinary use."""

from shardline_router.chat import lark

HEAD_BYTES = 64 * 1024  # the request line and the headers
PIPELINED = 16  # unanswered requests on one connection
JSON_DEPTH = 64
MESSAGES = 2048
CONTENT_PARTS = 1024  # in one message
STOP_CHARACTERS = 1024  # in one stop string
TOKEN_ID_ENTRIES = 1024  # in each of `logit_bias`, `stop_token_ids` and `bad_words`
BAD_WORD_TOKENS = 16_384  # of all the words, each with and without a space before it
CHOICES = 128  # `n`
TOOLS = 512
GRAMMAR_CHARACTERS = lark.MOST_CHARACTERS  # a schema, a regex, or the schemas of all tools
CACHE_SALT_CHARACTERS = 256
PRIORITY = 100  # either side of 0
SCALE = 1e6  # temperatures and repetition penalties stay within this factor of 1
