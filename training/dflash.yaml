# The dflash recipe, with its default values. Copy it, edit it, and pass it with --config.
training:
  kind: dflash
  epochs: 2
  batch_size: 4 # answers per step
  learning_rate: null # 1.75 over the target's hidden size, and 0.003 at most
  options:
    taps: null # the layers whose hidden states it takes; null is 2, L // 2 and L - 3, for L layers
    layers: 1
    mlp_ratio: 1 # the MLP's width, in hidden sizes
    block_size: null # the newest token, and a mask for each slot; null is 3 with a path, and else 5
    mask_token: null # an id that texts do not use; null is the last one
    path_width: null # of the recurrent correction, which exports leave out. null is 256, or 0 with DSpark's options
    unroll: 4 # depths trained with that correction
    export_weight: 0.5 # of the loss of the bare first pass, with which an export drafts
    causal: false # no slot sees later ones, as in JetSpec
    passes: 1 # each further pass refines the drafts of the last. Exports leave these out
    glancing: 0.0 # in training, the true tokens revealed for each wrong draft, as in Falcon
    correction_rank: 0 # above 0, each draft is corrected by the one before it, as in DSpark
    from_anchor: false # the newest token's slot drafts too, as in DSpark
    confidence: false # a head that lowers the chances of doubtful slots, as in DSpark
    copy: true # also draft tokens from the request's own text. Exports leave this out
    longest_match: 6 # matches in that text count up to this length
    loss: kl # or ce, reverse_kl, tvd++, lk
    vocab_coverage: 0.97 # the draft vocabulary covers this share of the answers' tokens,
    vocab_size: 32000 # but is never larger than this
    unroll_decay: 0.8 # each depth's weight in the loss, relative to the one before
    teacher_temperature: 0.5 # sharpens the target's distribution; 1 suits sampled traffic
    min_gain: 0.1 # a tree stops growing when another pass would gain fewer tokens than this
