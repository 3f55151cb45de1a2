# ENet, as in davidtvs/PyTorch-ENet. Channels, kernel sizes and the number of classes come from the checkpoint.
version: 1
inputs:
  image: {shape: [batch, 3, height, width], example: [1, 3, 360, 480], range: [0, 1]}
blocks:
  Unit:  # convolution, batch norm, activation: a Sequential whose layers are numbered from 0
    params: {act: PReLU, stride: 1, padding: 0, dilation: 1}
    layers:
      - {name: 0, type: Conv2d, stride: $stride, padding: $padding, dilation: $dilation}
      - {name: 1, type: BatchNorm2d}
      - {name: 2, type: $act}
  Join:  # how every bottleneck ends
    inputs: [ext, main]
    params: {act: PReLU, p: 0.1}
    layers:
      - {name: ext_regul, type: Dropout2d, p: $p}
      - {type: add, inputs: [main, previous]}
      - {name: out_activation, type: $act}
  Initial:
    layers:
      - {name: main_branch, type: Conv2d, stride: 2, padding: 1}
      - {name: ext_branch, type: MaxPool2d, inputs: [x], kernel_size: 3, stride: 2, padding: 1}
      - {type: cat, inputs: [main_branch, ext_branch], dim: 1}
      - {name: batch_norm, type: BatchNorm2d}
      - {name: out_activation, type: PReLU}
  Regular:
    params: {act: PReLU, dilation: 1, p: 0.1}
    layers:
      - {name: ext_conv1, type: Unit, act: $act}
      - {name: ext_conv2, type: Unit, act: $act, padding: $dilation, dilation: $dilation}
      - {name: ext_conv3, type: Unit, act: $act}
      - {type: Join, inputs: [previous, x], act: $act, p: $p}
  Asymmetric:  # 5x1, then 1x5
    layers:
      - {name: ext_conv1, type: Unit}
      - {name: ext_conv2, type: Unit, padding: [2, 0]}
      - {name: ext_conv2.3, type: Conv2d, padding: [0, 2]}
      - {name: ext_conv2.4, type: BatchNorm2d}
      - {name: ext_conv2.5, type: PReLU}
      - {name: ext_conv3, type: Unit}
      - {type: Join, inputs: [previous, x]}
  Down:
    params: {p: 0.1}
    layers:
      - {name: main_max1, type: MaxPool2d, kernel_size: 2, return_indices: true, outputs: [main, indices]}
      - {name: ext_conv1, type: Unit, inputs: [x], stride: 2}
      - {name: ext_conv2, type: Unit, padding: 1}
      - {name: ext_conv3, type: Unit}
      - {type: pad, inputs: [main], pad: [0, 0, 0, 0, 0, ext_conv3.size(1) - size(1)]}  # zero channels, to match
      - {type: Join, inputs: [ext_conv3, previous], p: $p, outputs: [y]}
    outputs: [y, indices]
  Up:
    inputs: [x, indices, like]  # `like` went into the matching Down block, and gives the size
    layers:
      - {name: main_conv1, type: Unit, act: Identity}
      - {name: main_unpool1, type: MaxUnpool2d, inputs: [previous, indices], kernel_size: 2, output_size: like.shape}
      - {name: ext_conv1, type: Unit, inputs: [x], act: ReLU}
      - {name: ext_tconv1, type: ConvTranspose2d, stride: 2, output_size: like.shape}
      - {name: ext_tconv1_bnorm, type: BatchNorm2d}
      - {name: ext_tconv1_activation, type: ReLU}
      - {name: ext_conv2, type: Unit, act: Identity}
      - {type: Join, inputs: [previous, main_unpool1], act: ReLU}
layers:
  - {name: initial_block, type: Initial}
  - {name: downsample1_0, type: Down, p: 0.01, outputs: [stage1, indices1]}
  - {name: regular1_$i, type: Regular, p: 0.01, repeat: {i: 1..4}}
  - {name: downsample2_0, type: Down, outputs: [stage2, indices2]}
  - {name: regular2_1, type: Regular}
  - {name: dilated2_2, type: Regular, dilation: 2}
  - {name: asymmetric2_3, type: Asymmetric}
  - {name: dilated2_4, type: Regular, dilation: 4}
  - {name: regular2_5, type: Regular}
  - {name: dilated2_6, type: Regular, dilation: 8}
  - {name: asymmetric2_7, type: Asymmetric}
  - {name: dilated2_8, type: Regular, dilation: 16}
  - {name: regular3_0, type: Regular}
  - {name: dilated3_1, type: Regular, dilation: 2}
  - {name: asymmetric3_2, type: Asymmetric}
  - {name: dilated3_3, type: Regular, dilation: 4}
  - {name: regular3_4, type: Regular}
  - {name: dilated3_5, type: Regular, dilation: 8}
  - {name: asymmetric3_6, type: Asymmetric}
  - {name: dilated3_7, type: Regular, dilation: 16}
  - {name: upsample4_0, type: Up, inputs: [previous, indices2, regular1_4]}
  - {name: regular4_$i, type: Regular, act: ReLU, repeat: {i: 1..2}}
  - {name: upsample5_0, type: Up, inputs: [previous, indices1, initial_block]}
  - {name: regular5_1, type: Regular, act: ReLU}
  - {name: transposed_conv, type: ConvTranspose2d, stride: 2, padding: 1, output_size: [height, width]}
outputs: {scores: transposed_conv}
