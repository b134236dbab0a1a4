# The eagle3 recipe, with its default values. Copy it, edit it, and pass it with --config.
training:
  kind: eagle3
  epochs: 2
  batch_size: 4 # answers per step
  learning_rate: null # 1.75 over the target's hidden size, and 0.003 at most
  options:
    taps: null # the layers whose hidden states it takes; null is 2, L // 2 and L - 3, for L layers
    layers: 1
    mlp_ratio: 1 # the MLP's width, in hidden sizes
    unroll: 3 # how many draft steps are unrolled in training
    window: null # how many positions a layer attends to, or 0 for all; null is 256
    feature_noise: 0.0 # noise on the hidden states in training, relative to their size
    feature_loss: null # the weight of also predicting the target's last hidden state; null is 12
    branch_weight: 1.0 # the weight of a rejected draft token that a sample holds, relative to a token of its answer
    warm_start: false # start the MLP from the target's last layer
    copy: true # also draft tokens from the request's own text. Of the exports, only vllm-plugin keeps this
    longest_match: 6 # matches in that text count up to this length
    loss: kl # or ce, reverse_kl, tvd++, lk
    vocab_coverage: 0.97 # the draft vocabulary covers this share of the answers' tokens,
    vocab_size: 32000 # but is never larger than this
    unroll_decay: 0.8 # each depth's weight in the loss, relative to the one before
    teacher_temperature: 0.5 # sharpens the target's distribution; 1 suits sampled traffic
    min_gain: 0.1 # a tree stops growing when another pass would gain fewer tokens than this
