build_features:
- opsmith.call aten::softmax.int v1/6;0,1 {"@shapes":[[9,40]],"dim":{"is":0},"dtype":{"is":null}}
- opsmith.call opsmith::half v1/6;0,1 {"default":{"is":"ab"}}
- opsmith.call opsmith::project v1/6;0,1|6;0,1 {"@shapes":[[9,40],[9,1]],"axis":{"is":[1]},"bias":"tensor"}
custom_classes: []
debug_info:
- rec.py
et_kernel_metadata:
  aten::softmax.int:
  - v1/6;0,1
  opsmith::half:
  - v1/6;0,1
  opsmith::project:
  - v1/6;0,1|6;0,1
include_all_non_op_selectives: false
include_all_operators: false
kernel_metadata: {}
operators:
  aten::softmax.int:
    debug_info:
    - rec.py
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: false
  opsmith::half:
    debug_info:
    - rec.py
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: false
  opsmith::project:
    debug_info:
    - rec.py
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: false
