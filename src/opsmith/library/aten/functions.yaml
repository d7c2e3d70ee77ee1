# The built-in operators. Their names and signatures are those of PyTorch 2.13's `aten::`.
# `pointwise` makes a body elementwise.

# Pointwise
- func: abs(Tensor self) -> Tensor
  tags: pointwise
- func: abs_(Tensor(a!) self) -> Tensor(a!)
- func: abs.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: acos(Tensor self) -> Tensor
  tags: pointwise
- func: acos_(Tensor(a!) self) -> Tensor(a!)
- func: acos.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: acosh(Tensor self) -> Tensor
  tags: pointwise
- func: acosh_(Tensor(a!) self) -> Tensor(a!)
- func: acosh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  tags: pointwise
- func: add_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)
- func: add.out(Tensor self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
- func: add.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor
  tags: pointwise
  autogen: add.Scalar_out
- func: add_.Scalar(Tensor(a!) self, Scalar other, Scalar alpha=1) -> Tensor(a!)
- func: addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor
  tags: pointwise
- func: addcdiv_(Tensor(a!) self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor(a!)
- func: addcdiv.out(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1, Tensor(a!) out) -> Tensor(a!)
- func: addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor
  tags: pointwise
- func: addcmul_(Tensor(a!) self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor(a!)
- func: addcmul.out(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1, Tensor(a!) out) -> Tensor(a!)
- func: asin(Tensor self) -> Tensor
  tags: pointwise
- func: asin_(Tensor(a!) self) -> Tensor(a!)
- func: asin.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: asinh(Tensor self) -> Tensor
  tags: pointwise
- func: asinh_(Tensor(a!) self) -> Tensor(a!)
- func: asinh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: atan(Tensor self) -> Tensor
  tags: pointwise
- func: atan_(Tensor(a!) self) -> Tensor(a!)
- func: atan.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: atan2(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: atan2_(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: atan2.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: atanh(Tensor self) -> Tensor
  tags: pointwise
- func: atanh_(Tensor(a!) self) -> Tensor(a!)
- func: atanh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_and.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: bitwise_and_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: bitwise_and.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_and.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: bitwise_and_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: bitwise_and.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_and.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  tags: pointwise
  autogen: bitwise_and.Scalar_Tensor_out
- func: bitwise_not(Tensor self) -> Tensor
  tags: pointwise
- func: bitwise_not_(Tensor(a!) self) -> Tensor(a!)
- func: bitwise_not.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_or.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: bitwise_or_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: bitwise_or.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_or.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: bitwise_or_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: bitwise_or.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_or.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  tags: pointwise
  autogen: bitwise_or.Scalar_Tensor_out
- func: bitwise_xor.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: bitwise_xor_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: bitwise_xor.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_xor.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: bitwise_xor_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: bitwise_xor.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: bitwise_xor.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  tags: pointwise
  autogen: bitwise_xor.Scalar_Tensor_out
- func: ceil(Tensor self) -> Tensor
  tags: pointwise
- func: ceil_(Tensor(a!) self) -> Tensor(a!)
- func: ceil.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor
  tags: pointwise
- func: clamp_(Tensor(a!) self, Scalar? min=None, Scalar? max=None) -> Tensor(a!)
- func: clamp.out(Tensor self, Scalar? min=None, Scalar? max=None, *, Tensor(a!) out) -> Tensor(a!)
- func: clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor
  tags: pointwise
- func: clamp_.Tensor(Tensor(a!) self, Tensor? min=None, Tensor? max=None) -> Tensor(a!)
- func: clamp.Tensor_out(Tensor self, Tensor? min=None, Tensor? max=None, *, Tensor(a!) out) -> Tensor(a!)
- func: clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor
  tags: pointwise
  autogen: clone.out
- func: cos(Tensor self) -> Tensor
  tags: pointwise
- func: cos_(Tensor(a!) self) -> Tensor(a!)
- func: cos.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: cosh(Tensor self) -> Tensor
  tags: pointwise
- func: cosh_(Tensor(a!) self) -> Tensor(a!)
- func: cosh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: div.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: div_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: div.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor
  tags: pointwise
- func: div_.Tensor_mode(Tensor(a!) self, Tensor other, *, str? rounding_mode) -> Tensor(a!)
- func: div.out_mode(Tensor self, Tensor other, *, str? rounding_mode, Tensor(a!) out) -> Tensor(a!)
- func: div.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  autogen: div.Scalar_out
- func: div_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor
  tags: pointwise
  autogen: div.Scalar_mode_out
- func: div_.Scalar_mode(Tensor(a!) self, Scalar other, *, str? rounding_mode) -> Tensor(a!)
- func: elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor
  tags: pointwise
- func: elu_(Tensor(a!) self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor(a!)
- func: elu.out(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1, *, Tensor(a!) out) -> Tensor(a!)
- func: eq.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: eq_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: eq.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: eq.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: eq_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: eq.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: erf(Tensor self) -> Tensor
  tags: pointwise
- func: erf_(Tensor(a!) self) -> Tensor(a!)
- func: erf.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: erfc(Tensor self) -> Tensor
  tags: pointwise
- func: erfc_(Tensor(a!) self) -> Tensor(a!)
- func: erfc.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: exp(Tensor self) -> Tensor
  tags: pointwise
- func: exp_(Tensor(a!) self) -> Tensor(a!)
- func: exp.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: exp2(Tensor self) -> Tensor
  tags: pointwise
- func: exp2_(Tensor(a!) self) -> Tensor(a!)
- func: exp2.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: expm1(Tensor self) -> Tensor
  tags: pointwise
- func: expm1_(Tensor(a!) self) -> Tensor(a!)
- func: expm1.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: floor(Tensor self) -> Tensor
  tags: pointwise
- func: floor_(Tensor(a!) self) -> Tensor(a!)
- func: floor.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: fmod.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: fmod_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: fmod.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: fmod.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: fmod_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: fmod.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: ge.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: ge_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: ge.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: ge.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: ge_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: ge.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: gelu(Tensor self, *, str approximate='none') -> Tensor
  tags: pointwise
- func: gelu_(Tensor(a!) self, *, str approximate='none') -> Tensor(a!)
- func: gelu.out(Tensor self, *, str approximate='none', Tensor(a!) out) -> Tensor(a!)
- func: gt.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: gt_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: gt.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: gt.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: gt_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: gt.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor
  tags: pointwise
- func: hardtanh_(Tensor(a!) self, Scalar min_val=-1, Scalar max_val=1) -> Tensor(a!)
- func: hardtanh.out(Tensor self, Scalar min_val=-1, Scalar max_val=1, *, Tensor(a!) out) -> Tensor(a!)
- func: isinf(Tensor self) -> Tensor
  tags: pointwise
  autogen: isinf.out
- func: isnan(Tensor self) -> Tensor
  tags: pointwise
  autogen: isnan.out
- func: le.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: le_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: le.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: le.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: le_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: le.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor
  tags: pointwise
- func: leaky_relu_(Tensor(a!) self, Scalar negative_slope=0.01) -> Tensor(a!)
- func: leaky_relu.out(Tensor self, Scalar negative_slope=0.01, *, Tensor(a!) out) -> Tensor(a!)
- func: lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor
  tags: pointwise
- func: lerp_.Scalar(Tensor(a!) self, Tensor end, Scalar weight) -> Tensor(a!)
- func: lerp.Scalar_out(Tensor self, Tensor end, Scalar weight, *, Tensor(a!) out) -> Tensor(a!)
- func: lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor
  tags: pointwise
- func: lerp_.Tensor(Tensor(a!) self, Tensor end, Tensor weight) -> Tensor(a!)
- func: lerp.Tensor_out(Tensor self, Tensor end, Tensor weight, *, Tensor(a!) out) -> Tensor(a!)
- func: log(Tensor self) -> Tensor
  tags: pointwise
- func: log_(Tensor(a!) self) -> Tensor(a!)
- func: log.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: log10(Tensor self) -> Tensor
  tags: pointwise
- func: log10_(Tensor(a!) self) -> Tensor(a!)
- func: log10.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: log1p(Tensor self) -> Tensor
  tags: pointwise
- func: log1p_(Tensor(a!) self) -> Tensor(a!)
- func: log1p.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: log2(Tensor self) -> Tensor
  tags: pointwise
- func: log2_(Tensor(a!) self) -> Tensor(a!)
- func: log2.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: logical_and(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: logical_and_(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: logical_and.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: logical_not(Tensor self) -> Tensor
  tags: pointwise
- func: logical_not_(Tensor(a!) self) -> Tensor(a!)
- func: logical_not.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: logical_or(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: logical_or_(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: logical_or.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: logical_xor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: logical_xor_(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: logical_xor.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: lt.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: lt_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: lt.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: lt.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: lt_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: lt.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor
  tags: pointwise
  autogen: masked_fill.Scalar_out
- func: masked_fill_.Scalar(Tensor(a!) self, Tensor mask, Scalar value) -> Tensor(a!)
- func: masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor
  tags: pointwise
  autogen: masked_fill.Tensor_out
- func: masked_fill_.Tensor(Tensor(a!) self, Tensor mask, Tensor value) -> Tensor(a!)
- func: maximum(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: maximum.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: minimum(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: minimum.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: mul.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: mul_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: mul.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: mul.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  autogen: mul.Scalar_out
- func: mul_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: ne.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: ne_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: ne.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: ne.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: ne_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: ne.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: neg(Tensor self) -> Tensor
  tags: pointwise
- func: neg_(Tensor(a!) self) -> Tensor(a!)
- func: neg.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor
  tags: pointwise
- func: pow_.Tensor(Tensor(a!) self, Tensor exponent) -> Tensor(a!)
- func: pow.Tensor_Tensor_out(Tensor self, Tensor exponent, *, Tensor(a!) out) -> Tensor(a!)
- func: pow.Scalar(Scalar self, Tensor exponent) -> Tensor
  tags: pointwise
- func: pow.Scalar_out(Scalar self, Tensor exponent, *, Tensor(a!) out) -> Tensor(a!)
- func: pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor
  tags: pointwise
- func: pow_.Scalar(Tensor(a!) self, Scalar exponent) -> Tensor(a!)
- func: pow.Tensor_Scalar_out(Tensor self, Scalar exponent, *, Tensor(a!) out) -> Tensor(a!)
- func: reciprocal(Tensor self) -> Tensor
  tags: pointwise
- func: reciprocal_(Tensor(a!) self) -> Tensor(a!)
- func: reciprocal.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: relu(Tensor self) -> Tensor
  tags: pointwise
  autogen: relu.out
- func: relu_(Tensor(a!) self) -> Tensor(a!)
- func: remainder.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: remainder_.Scalar(Tensor(a!) self, Scalar other) -> Tensor(a!)
- func: remainder.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
- func: remainder.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: remainder_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
- func: remainder.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: remainder.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  tags: pointwise
  autogen: remainder.Scalar_Tensor_out
- func: round(Tensor self) -> Tensor
  tags: pointwise
- func: round_(Tensor(a!) self) -> Tensor(a!)
- func: round.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: round.decimals(Tensor self, *, int decimals) -> Tensor
  tags: pointwise
- func: round_.decimals(Tensor(a!) self, *, int decimals) -> Tensor(a!)
- func: round.decimals_out(Tensor self, *, int decimals, Tensor(a!) out) -> Tensor(a!)
- func: rsqrt(Tensor self) -> Tensor
  tags: pointwise
- func: rsqrt_(Tensor(a!) self) -> Tensor(a!)
- func: rsqrt.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  tags: pointwise
  autogen: rsub.Tensor_out
- func: rsub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor
  tags: pointwise
  autogen: rsub.Scalar_out
- func: sigmoid(Tensor self) -> Tensor
  tags: pointwise
- func: sigmoid_(Tensor(a!) self) -> Tensor(a!)
- func: sigmoid.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: sign(Tensor self) -> Tensor
  tags: pointwise
- func: sign_(Tensor(a!) self) -> Tensor(a!)
- func: sign.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: silu(Tensor self) -> Tensor
  tags: pointwise
- func: silu_(Tensor(a!) self) -> Tensor(a!)
- func: silu.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: sin(Tensor self) -> Tensor
  tags: pointwise
- func: sin_(Tensor(a!) self) -> Tensor(a!)
- func: sin.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: sinh(Tensor self) -> Tensor
  tags: pointwise
- func: sinh_(Tensor(a!) self) -> Tensor(a!)
- func: sinh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor
  tags: pointwise
- func: softplus.out(Tensor self, Scalar beta=1, Scalar threshold=20, *, Tensor(a!) out) -> Tensor(a!)
- func: sqrt(Tensor self) -> Tensor
  tags: pointwise
- func: sqrt_(Tensor(a!) self) -> Tensor(a!)
- func: sqrt.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  tags: pointwise
- func: sub_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)
- func: sub.out(Tensor self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
- func: sub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor
  tags: pointwise
  autogen: sub.Scalar_out
- func: sub_.Scalar(Tensor(a!) self, Scalar other, Scalar alpha=1) -> Tensor(a!)
- func: tan(Tensor self) -> Tensor
  tags: pointwise
- func: tan_(Tensor(a!) self) -> Tensor(a!)
- func: tan.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: tanh(Tensor self) -> Tensor
  tags: pointwise
- func: tanh_(Tensor(a!) self) -> Tensor(a!)
- func: tanh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: trunc(Tensor self) -> Tensor
  tags: pointwise
- func: trunc_(Tensor(a!) self) -> Tensor(a!)
- func: trunc.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: where.self(Tensor condition, Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: where.self_out(Tensor condition, Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: where.ScalarSelf(Tensor condition, Scalar self, Tensor other) -> Tensor
  tags: pointwise
- func: where.ScalarOther(Tensor condition, Tensor self, Scalar other) -> Tensor
  tags: pointwise
- func: where.Scalar(Tensor condition, Scalar self, Scalar other) -> Tensor
  tags: pointwise

# Reductions, normalisations and matrix products
- func: sum(Tensor self, *, ScalarType? dtype=None) -> Tensor
  autogen: sum.out
- func: sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
- func: sum.IntList_out(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: prod(Tensor self, *, ScalarType? dtype=None) -> Tensor
  autogen: prod.out
- func: prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
- func: prod.int_out(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: mean(Tensor self, *, ScalarType? dtype=None) -> Tensor
- func: mean.dtype_out(Tensor self, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
- func: mean.out(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: amax(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor
- func: amax.out(Tensor self, int[1] dim=[], bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: amin(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor
- func: amin.out(Tensor self, int[1] dim=[], bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)
- func: max.dim_max(Tensor self, int dim, bool keepdim=False, *, Tensor(a!) max, Tensor(b!) max_values) -> (Tensor(a!) values, Tensor(b!) indices)
- func: max(Tensor self) -> Tensor
- func: max.unary_out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: max.other(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: max.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)
- func: min.dim_min(Tensor self, int dim, bool keepdim=False, *, Tensor(a!) min, Tensor(b!) min_indices) -> (Tensor(a!) values, Tensor(b!) indices)
- func: min(Tensor self) -> Tensor
- func: min.unary_out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: min.other(Tensor self, Tensor other) -> Tensor
  tags: pointwise
- func: min.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
- func: argmax(Tensor self, int? dim=None, bool keepdim=False) -> Tensor
- func: argmax.out(Tensor self, int? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: argmin(Tensor self, int? dim=None, bool keepdim=False) -> Tensor
- func: argmin.out(Tensor self, int? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: any.dim(Tensor self, int dim, bool keepdim=False) -> Tensor
- func: any.out(Tensor self, int dim, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: any.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor
- func: any.dims_out(Tensor self, int[]? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: any(Tensor self) -> Tensor
- func: any.all_out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: all.dim(Tensor self, int dim, bool keepdim=False) -> Tensor
- func: all.out(Tensor self, int dim, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: all.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor
- func: all.dims_out(Tensor self, int[]? dim=None, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: all(Tensor self) -> Tensor
- func: all.all_out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
- func: var(Tensor self, bool unbiased=True) -> Tensor
- func: var.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> Tensor
- func: var.out(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: var.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> Tensor
- func: var.correction_out(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False, Tensor(a!) out) -> Tensor(a!)
- func: std(Tensor self, bool unbiased=True) -> Tensor
- func: std.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> Tensor
- func: std.out(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: std.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> Tensor
- func: std.correction_out(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False, Tensor(a!) out) -> Tensor(a!)
- func: var_mean(Tensor self, bool unbiased=True) -> (Tensor, Tensor)
- func: var_mean.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> (Tensor, Tensor)
- func: var_mean.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> (Tensor, Tensor)
  autogen: var_mean.correction_out
- func: logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor
- func: logsumexp.out(Tensor self, int[1] dim, bool keepdim=False, *, Tensor(a!) out) -> Tensor(a!)
- func: cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor
- func: cumsum_(Tensor(a!) self, int dim, *, ScalarType? dtype=None) -> Tensor(a!)
- func: cumsum.out(Tensor self, int dim, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor
- func: cumprod_(Tensor(a!) self, int dim, *, ScalarType? dtype=None) -> Tensor(a!)
- func: cumprod.out(Tensor self, int dim, *, ScalarType? dtype=None, Tensor(a!) out) -> Tensor(a!)
- func: softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor
- func: softmax.int_out(Tensor self, int dim, ScalarType? dtype=None, *, Tensor(a!) out) -> Tensor(a!)
- func: _softmax(Tensor self, int dim, bool half_to_float) -> Tensor
- func: _softmax.out(Tensor self, int dim, bool half_to_float, *, Tensor(a!) out) -> Tensor(a!)
- func: log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor
- func: log_softmax.int_out(Tensor self, int dim, ScalarType? dtype=None, *, Tensor(a!) out) -> Tensor(a!)
- func: _log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor
- func: _log_softmax.out(Tensor self, int dim, bool half_to_float, *, Tensor(a!) out) -> Tensor(a!)
- func: layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, bool cudnn_enable=True) -> Tensor
- func: native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)
  autogen: native_layer_norm.out
- func: rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor
- func: mm(Tensor self, Tensor mat2) -> Tensor
- func: mm.out(Tensor self, Tensor mat2, *, Tensor(a!) out) -> Tensor(a!)
- func: addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor
- func: addmm_(Tensor(a!) self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor(a!)
- func: addmm.out(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)
- func: bmm(Tensor self, Tensor mat2) -> Tensor
- func: bmm.out(Tensor self, Tensor mat2, *, Tensor(a!) out) -> Tensor(a!)
- func: linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor
- func: linear.out(Tensor input, Tensor weight, Tensor? bias=None, *, Tensor(a!) out) -> Tensor(a!)
- func: matmul(Tensor self, Tensor other) -> Tensor
- func: matmul.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
