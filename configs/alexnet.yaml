# AlexNet, for torchvision's checkpoint. At this size the result holds stock Keras layers only.
version: 1
inputs:
  image: {shape: [batch, 3, 224, 224], example: [1, 3, 224, 224]}
layers:
  - name: features
    type: Sequential  # numbers its layers, as PyTorch does
    layers:
      - {type: Conv2d, stride: 4, padding: 2}
      - {type: ReLU}
      - {type: MaxPool2d, kernel_size: 3, stride: 2}
      - {type: Conv2d, padding: 2}
      - {type: ReLU}
      - {type: MaxPool2d, kernel_size: 3, stride: 2}
      - {type: Conv2d, padding: 1}
      - {type: ReLU}
      - {type: Conv2d, padding: 1}
      - {type: ReLU}
      - {type: Conv2d, padding: 1}
      - {type: ReLU}
      - {type: MaxPool2d, kernel_size: 3, stride: 2}
  - {name: avgpool, type: AdaptiveAvgPool2d, output_size: 6}
  - {type: Flatten}
  - name: classifier
    type: Sequential
    layers:
      - {type: Dropout}
      - {type: Linear}
      - {type: ReLU}
      - {type: Dropout}
      - {type: Linear}
      - {type: ReLU}
      - {type: Linear}
outputs: {logits: classifier}
