build_features:
- opsmith.call aten::cat v1/6;0,1|6;0,1 {"@shapes":[[9,40],[9,40]],"dim":{"is":1},"tensors":["tensor","tensor"]}
- opsmith.call aten::softmax.int v1/6;0,1 {"@shapes":[[9,40]],"dim":{"is":0},"dtype":{"is":null}}
custom_classes: []
debug_info:
- rec.py
et_kernel_metadata:
  aten::add.Tensor:
  - v1/6;0,1|6;0,1
  aten::cat:
  - v1/6;0,1|6;0,1
  aten::relu:
  - v1/4;0,1
  aten::softmax.int:
  - v1/6;0,1
include_all_non_op_selectives: false
include_all_operators: false
kernel_metadata: {}
operators:
  aten::add.Tensor:
    debug_info:
    - rec.py
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: false
  aten::cat:
    debug_info:
    - rec.py
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: false
  aten::relu:
    debug_info:
    - rec.py
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: false
  aten::softmax.int:
    debug_info:
    - rec.py
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: false
