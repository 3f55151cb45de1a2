# CRAFT text detection, as in clovaai/CRAFT-pytorch. The checkpoint's `module.` prefix is stripped by itself.
version: 1
inputs:
  image: {shape: [batch, 3, height, width], example: [1, 3, 96, 128]}
blocks:
  Vgg:  # the slices keep the layer numbers of VGG-16, so the names are parameters
    params: [conv, bn]
    layers:
      - {name: $conv, type: Conv2d, padding: 1}
      - {name: $bn, type: BatchNorm2d}
      - {type: ReLU}
  DoubleConv:
    layers:
      - name: conv
        type: Sequential
        layers:
          - {type: Conv2d}
          - {type: BatchNorm2d}
          - {type: ReLU}
          - {type: Conv2d, padding: 1}
          - {type: BatchNorm2d}
          - {type: ReLU}
  Up:
    inputs: [x, skip]
    layers:
      # What ONNX calls a Resize with `pytorch_half_pixel`
      - {type: interpolate, size: "skip.shape[2:]", mode: bilinear, align_corners: false}
      - {type: cat, inputs: [previous, skip], dim: 1}
      - {type: DoubleConv}
layers:
  # Slices 2 to 4 begin with an in-place ReLU, so s1, s2 and s3 are read after it. s4 is not.
  - {type: Vgg, conv: basenet.slice1.0, bn: basenet.slice1.1}
  - {type: Vgg, conv: basenet.slice1.3, bn: basenet.slice1.4}
  - {type: MaxPool2d, kernel_size: 2}
  - {type: Vgg, conv: basenet.slice1.7, bn: basenet.slice1.8}
  - {type: Vgg, conv: basenet.slice1.10, bn: basenet.slice1.11, outputs: [s1]}
  - {type: MaxPool2d, kernel_size: 2}
  - {type: Vgg, conv: basenet.slice2.14, bn: basenet.slice2.15}
  - {type: Vgg, conv: basenet.slice2.17, bn: basenet.slice2.18, outputs: [s2]}
  - {type: Vgg, conv: basenet.slice3.20, bn: basenet.slice3.21}
  - {type: MaxPool2d, kernel_size: 2}
  - {type: Vgg, conv: basenet.slice3.24, bn: basenet.slice3.25}
  - {type: Vgg, conv: basenet.slice3.27, bn: basenet.slice3.28, outputs: [s3]}
  - {type: Vgg, conv: basenet.slice4.30, bn: basenet.slice4.31}
  - {type: MaxPool2d, kernel_size: 2}
  - {type: Vgg, conv: basenet.slice4.34, bn: basenet.slice4.35}
  - {name: basenet.slice4.37, type: Conv2d, padding: 1}
  - {name: basenet.slice4.38, type: BatchNorm2d, outputs: [s4]}
  - {name: basenet.slice5.0, type: MaxPool2d, kernel_size: 3, stride: 1, padding: 1}
  - {name: basenet.slice5.1, type: Conv2d, padding: 6, dilation: 6}
  - {name: basenet.slice5.2, type: Conv2d}
  - {type: cat, inputs: [previous, s4], dim: 1}
  - {name: upconv1, type: DoubleConv}
  - {name: upconv2, type: Up, inputs: [previous, s3]}
  - {name: upconv3, type: Up, inputs: [previous, s2]}
  - {name: upconv4, type: Up, inputs: [previous, s1]}
  - name: conv_cls
    type: Sequential
    layers:
      - {type: Conv2d, padding: 1}
      - {type: ReLU}
      - {type: Conv2d, padding: 1}
      - {type: ReLU}
      - {type: Conv2d, padding: 1}
      - {type: ReLU}
      - {type: Conv2d}
      - {type: ReLU}
      - {type: Conv2d}
  - {name: scores, type: permute, dims: [0, 2, 3, 1]}  # region and affinity
outputs: {scores: scores, features: upconv4}
