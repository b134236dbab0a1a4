# The hydra recipe, with its default values. Copy it, edit it, and pass it with --config.
training:
  kind: hydra
  epochs: 2
  batch_size: 4 # answers per step
  learning_rate: null # 1.75 over the target's hidden size, and 0.003 at most
  options:
    heads: 4 # which is also the depth of a draft tree
    short_range: 0 # the heads share an encoder of this many of the newest tokens, up to 8
    mlp_ratio: 1 # the MLP's width, in hidden sizes
    copy: true # also draft tokens from the request's own text
    longest_match: 6 # matches in that text count up to this length
    loss: kl # or ce, reverse_kl, tvd++, lk
    vocab_coverage: 0.97 # the draft vocabulary covers this share of the answers' tokens,
    vocab_size: 32000 # but is never larger than this
    unroll_decay: 0.8 # each depth's weight in the loss, relative to the one before
    teacher_temperature: 0.5 # sharpens the target's distribution; 1 suits sampled traffic
    min_gain: 0.1 # a tree stops growing when another pass would gain fewer tokens than this
