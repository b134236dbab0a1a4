# The medusa recipe, with its default values. Copy it, edit it, and pass it with --config.
training:
  kind: medusa
  epochs: 2
  batch_size: 4 # answers per step
  learning_rate: null # 1.75 over the target's hidden size, and 0.003 at most
  options:
    heads: 3 # which is also the depth of a draft tree
    layers: 1 # per head
    adapter: false # the heads also see the newest token. No export holds this,
    attention_layers: 0 # or these layers, in which the heads attend to each other
    ngram: 0 # rescore drafts with n-grams up to this length, from the route's past answers
    loss: kl # or ce, reverse_kl, tvd++, lk
    vocab_coverage: 0.97 # the draft vocabulary covers this share of the answers' tokens,
    vocab_size: 32000 # but is never larger than this
    unroll_decay: 0.8 # each depth's weight in the loss, relative to the one before
    teacher_temperature: 0.5 # sharpens the target's distribution; 1 suits sampled traffic
    min_gain: 0.1 # a tree stops growing when another pass would gain fewer tokens than this
