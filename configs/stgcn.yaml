# ST-GCN for Kinetics skeletons, as in yysijie/st-gcn.
version: 1
inputs:
  # (N, C, T, V, M): x, y and confidence, over time, for 18 joints of 2 people
  skeletons: {shape: [batch, 3, time, 18, 2], example: [1, 3, 300, 18, 2]}
blocks:
  Residual:
    params: [stride]
    layers:
      - {name: 0, type: Conv2d, stride: [$stride, 1]}
      - {name: 1, type: BatchNorm2d}
  GraphBlock:
    inputs: [x, A, importance]
    params: {stride: 1, residual: true, project: false}
    layers:
      - {name: graph, type: mul, inputs: [A, importance]}
      - {name: gcn.conv, type: Conv2d, inputs: [x]}
      - {type: unflatten, dim: 1, sizes: [A.size(0), -1]}
      - {name: gcn, type: einsum, inputs: [previous, graph], equation: "nkctv,kvw->nctw"}
      - name: tcn
        type: Sequential
        layers:
          - {type: BatchNorm2d}
          - {type: ReLU}
          - {type: Conv2d, stride: [$stride, 1], padding: [4, 0]}
          - {type: BatchNorm2d}
      - {name: residual, type: Residual, inputs: [x], stride: $stride, when: $project}  # else x passes through
      - {type: add, inputs: [tcn, residual], when: $residual}
      - {name: relu, type: ReLU}
layers:
  - {type: permute, dims: [0, 4, 3, 1, 2]}
  - {type: view, shape: [size(0) * size(1), size(2) * size(3), size(4)]}  # (N*M, V*C, T)
  - {name: data_bn, type: BatchNorm1d}
  - {type: unflatten, dim: 1, sizes: [18, 3]}
  - {type: permute, dims: [0, 2, 3, 1]}  # (N*M, C, T, V)
  - {name: A, type: Buffer}
  - {name: edge_importance.$i, type: Parameter, repeat: 10}
  - name: st_gcn_networks.$i
    type: GraphBlock
    inputs: [previous, A, edge_importance.$i]
    stride: $stride
    residual: $residual
    project: $project
    repeat:
      i:        0..9
      stride:   [1, 1, 1, 1, 2, 1, 1, 2, 1, 1]
      project:  [0, 0, 0, 0, 1, 0, 0, 1, 0, 0]
      residual: [0, 1, 1, 1, 1, 1, 1, 1, 1, 1]
  - {type: AdaptiveAvgPool2d, output_size: 1}  # over time and joints
  - {type: unflatten, dim: 0, sizes: [-1, 2]}
  - {type: mean, dim: 1}  # over people
  - {name: fcn, type: Conv2d}
  - {name: scores, type: Flatten}
outputs: [scores]
