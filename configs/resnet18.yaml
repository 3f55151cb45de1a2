# ResNet-18, for torchvision's and timm's checkpoints. The result holds stock Keras layers only.
version: 1
inputs:
  image: {shape: [batch, 3, height, width], example: [1, 3, 224, 224]}
blocks:
  Shortcut:
    layers:
      - {name: 0, type: Conv2d, stride: 2}
      - {name: 1, type: BatchNorm2d}
  BasicBlock:
    params: {stride: 1, project: false}
    layers:
      - {name: conv1, type: Conv2d, stride: $stride, padding: 1}
      - {name: bn1, type: BatchNorm2d}
      - {type: ReLU}
      - {name: conv2, type: Conv2d, padding: 1}
      - {name: bn2, type: BatchNorm2d}
      - {name: downsample, type: Shortcut, inputs: [x], when: $project}  # else x passes through
      - {type: add, inputs: [bn2, downsample]}
      - {type: ReLU}
  Stage:
    layers:
      - {name: 0, type: BasicBlock, stride: 2, project: true}
      - {name: 1, type: BasicBlock}
layers:
  - {name: conv1, type: Conv2d, stride: 2, padding: 3}
  - {name: bn1, type: BatchNorm2d}
  - {name: relu, type: ReLU}
  - {name: maxpool, type: MaxPool2d, kernel_size: 3, stride: 2, padding: 1}
  - {name: layer1.$i, type: BasicBlock, repeat: 2}
  - {name: layer$i, type: Stage, repeat: {i: 2..4}}
  - {name: avgpool, type: AdaptiveAvgPool2d, output_size: 1}
  - {type: Flatten}
  - {name: fc, type: Linear}
outputs: {logits: fc}
