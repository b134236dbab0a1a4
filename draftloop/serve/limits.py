"""What one HTTP request may hold. `Sampling` has the limits on its options."""

BODY_BYTES = 4 << 20
MESSAGES = 10_000
PROMPTS = 256
SEQUENCES = 512  # prompts times n
BIASES = 20_000
TOOLS = 256
TOKENS = 8_000_000  # over all answers, each with its prompt
LOGPROBS = 1_000_000  # with their alternatives, and with those of echoed prompts
ECHOED_CHARACTERS = 32_000_000
TOKENIZED = 131_072  # by /tokenize and /detokenize, or the context if that is longer
