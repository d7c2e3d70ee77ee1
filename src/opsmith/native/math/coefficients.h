// Written by scripts/fit_coefficients.py.
#pragma once
#include "abi.h"

namespace opsmith {
struct ExpFit {  // exp(x) = 1 + x + x^2 P(x)
  static constexpr f32 single[] = {0x1.fffffep-2, 0x1.5554bp-3, 0x1.555718p-5, 0x1.1227c2p-7,
                                   0x1.6b71b2p-10};
  static constexpr f64 wide[] = {
      0x1.0000000000005p-1,  0x1.555555555553ep-3,  0x1.55555555520e4p-5,  0x1.1111111117b82p-7,
      0x1.6c16c17f3f572p-10, 0x1.a01a017c5fef4p-13, 0x1.a019a6636ce67p-16, 0x1.71de76dd5ec96p-19,
      0x1.28a2d72b5a04ap-22, 0x1.ae880c35e23a2p-26};
};
struct Expm1Fit {  // the same, one term longer
  static constexpr f32 single[] = {0x1p-1,        0x1.555554p-3, 0x1.5554fp-5,
                                   0x1.111304p-7, 0x1.6d439p-10, 0x1.9e117ap-13};
  static constexpr f64 wide[] = {0x1p-1,
                                 0x1.5555555555559p-3,
                                 0x1.555555555554dp-5,
                                 0x1.111111110f647p-7,
                                 0x1.6c16c16c1aabdp-10,
                                 0x1.a01a01b00d24bp-13,
                                 0x1.a01a018e2ffd1p-16,
                                 0x1.71ddf7ee80f8ap-19,
                                 0x1.27e512d9d59b2p-22,
                                 0x1.af5f72838ae06p-26,
                                 0x1.1f1af4d90a992p-29};
};
struct Exp2Fit {  // 2^x = 1 + x P(x)
  static constexpr f32 single[] = {0x1.62e43p-1,  0x1.ebfbd6p-3,  0x1.c6af76p-5,
                                   0x1.3b3208p-7, 0x1.5f0b84p-10, 0x1.3eb4b2p-13};
  static constexpr f64 wide[] = {
      0x1.62e42fefa39efp-1,  0x1.ebfbdff82c5a4p-3,  0x1.c6b08d704a127p-5,  0x1.3b2ab6fba01aep-7,
      0x1.5d87fe78a001p-10,  0x1.4309130ebf6bfp-13, 0x1.ffcbfc5e63d19p-17, 0x1.62bfc7d61a3bfp-20,
      0x1.b525355d44125p-24, 0x1.e61af61dc3b47p-28, 0x1.e95575bb622e2p-32};
};
struct LogFit {  // 2 atanh(x) = 2x + x^3 P(x^2)
  static constexpr f32 single[] = {0x1.5555b4p-1, 0x1.992ac6p-2, 0x1.36e8dcp-2};
  static constexpr f64 wide[] = {0x1.555555555554fp-1, 0x1.999999999c151p-2, 0x1.24924921e7ecap-2,
                                 0x1.c71c748bdc417p-3, 0x1.745c4be095311p-3, 0x1.3b359ce462873p-3,
                                 0x1.0dce12ede46c1p-3, 0x1.1b700502c85fbp-3};
};
struct PowLogFit {  // 2 atanh(x) = 2x + 2/3 x^3 + x^5 P(x^2)
  static constexpr f32 single[] = {0x1.999aap-2, 0x1.241a4ep-2, 0x1.e8e492p-3};
  static constexpr f64 wide[] = {0x1.9999999999968p-2, 0x1.2492492498d35p-2, 0x1.c71c71bc791b8p-3,
                                 0x1.745d1bc262d7p-3,  0x1.3b12992c4978p-3,  0x1.113a02309038ep-3,
                                 0x1.dad2ffe46a0c1p-4, 0x1.01759f047b1d8p-3};
};
struct CosFit {  // cos(x) = 1 + x^2 P(x^2)
  static constexpr f32 single[] = {-0x1p-1, 0x1.555548p-5, -0x1.6c0b08p-10, 0x1.999a6cp-16};
  static constexpr f64 wide[] = {-0x1p-1,
                                 0x1.555555555554ap-5,
                                 -0x1.6c16c16c14e28p-10,
                                 0x1.a01a019c62e9cp-16,
                                 -0x1.27e4f7d38e6a2p-22,
                                 0x1.1ee9c85c655fep-29,
                                 -0x1.8f9cd088420fap-37};
};
struct SinFit {  // sin(x) = x + x^3 P(x^2)
  static constexpr f32 single[] = {-0x1.555544p-3, 0x1.1106c4p-7, -0x1.991ad2p-13};
  static constexpr f64 wide[] = {-0x1.5555555555546p-3,  0x1.111111110f427p-7,
                                 -0x1.a01a019b88812p-13, 0x1.71de350145f3ap-19,
                                 -0x1.ae5e09945e18ap-26, 0x1.5d78214799cfdp-33};
};
struct SinhFit {  // sinh(x) = x + x^3 P(x^2)
  static constexpr f32 single[] = {0x1.555598p-3, 0x1.10f768p-7, 0x1.ab3fdp-13};
  static constexpr f64 wide[] = {
      0x1.5555555555556p-3,  0x1.111111111103fp-7,  0x1.a01a01a031b2p-13, 0x1.71de3a403765ap-19,
      0x1.ae646b66338b9p-26, 0x1.6118d5eee780fp-33, 0x1.b5318c6d34adcp-41};
};
struct AsinFit {  // asin(x) = x + x^3 P(x^2)
  static constexpr f32 single[] = {0x1.5555c8p-3, 0x1.330206p-4, 0x1.747b74p-5, 0x1.8c413ep-6,
                                   0x1.5959cp-5};
  static constexpr f64 wide[] = {0x1.5555555555391p-3, 0x1.333333336e6aap-4,  0x1.6db6db4286c6ep-5,
                                 0x1.f1c72c35686ebp-6, 0x1.6e89f48da32ecp-6,  0x1.1c6bdd740937cp-6,
                                 0x1.c6fe0ed306062p-7, 0x1.8ec120a8530acp-7,  0x1.abde95b6e5f0ap-8,
                                 0x1.3feabfabb7fa3p-6, -0x1.09c44733b3483p-6, 0x1.056886b5ee935p-5};
};
struct AtanFit {  // atan(x) = x + x^3 P(x^2)
  static constexpr f32 single[] = {-0x1.5554dcp-2, 0x1.9978eap-3, -0x1.230a84p-3, 0x1.b4de7ap-4,
                                   -0x1.35514ap-4, 0x1.61f21ep-5, -0x1.0c1f1ep-6, 0x1.7ebb46p-9};
  static constexpr f64 wide[] = {
      -0x1.5555555555525p-2, 0x1.99999999954a1p-3,  -0x1.249249237bf76p-3,  0x1.c71c717f1f6bfp-4,
      -0x1.745d11a386c99p-4, 0x1.3b136625fa7c1p-4,  -0x1.110e4dbbcf187p-4,  0x1.e1bb8082d50b6p-5,
      -0x1.ae5dd3fa388c3p-5, 0x1.82d8d88c40128p-5,  -0x1.599f00f0facc5p-5,  0x1.2c249ab39a824p-5,
      -0x1.e9dc3b8dba50cp-6, 0x1.681955a0037a4p-6,  -0x1.c74ef36bed928p-7,  0x1.d75fb62a96339p-8,
      -0x1.79dfaf6967914p-9, 0x1.b37e7c9e715cep-11, -0x1.3eccb2eb941d3p-13, 0x1.bb476fa5d9ac8p-17};
};
struct ErfFit {  // -log(erfc(x)) = x + x P(x)
  static constexpr f32 single[] = {0x1.06eba8p-3,   0x1.45f2fep-1,   0x1.a4f97p-4,
                                   -0x1.39c24p-6,   -0x1.599064p-13, 0x1.b601ep-10,
                                   -0x1.4cc32ep-11, 0x1.ef5e5ep-14,  -0x1.38267ep-17};
  static constexpr f64 wide[] = {
      0x1.06eba8214db61p-3,   0x1.45f306dc9cb0bp-1,   0x1.a4f4e2a169f3cp-4,
      -0x1.39668579a444fp-6,  -0x1.b6b72c01ba6e5p-13, 0x1.bca7103a7e87fp-10,
      -0x1.356b0223c454dp-11, 0x1.b4a0992b38da8p-16,  0x1.0cf34cb38cee4p-14,
      -0x1.e6f07c0920e13p-16, 0x1.403abd02730b9p-19,  0x1.0c5f25db6224ap-18,
      -0x1.766d72e02c10ap-19, 0x1.241e5fab909ap-20,   -0x1.3c2c1f2351e4cp-22,
      0x1.e8e79c93ca4fp-25,   -0x1.017a375ff1e66p-27, 0x1.2db6bb7775e78p-31,
      0x1.5b7069fb29984p-38,  -0x1.89c70750f53d2p-38, 0x1.27690a9fd11e4p-41,
      -0x1.3de91698e0aacp-46};
};
struct ErfcFit {  // erfc(x) exp(x^2) (1 + 2x) = 1 + P((x - 3) / (x + 3))
  static constexpr f32 single[] = {0x1.03148cp-2, -0x1.15c08ap-3,  -0x1.85a24p-5,  0x1.09840ep-3,
                                   -0x1.e8853p-4, 0x1.17bf6cp-4,   -0x1.861c44p-6, 0x1.4e9d3p-9,
                                   0x1.083408p-9, -0x1.896fcap-11, -0x1.0df0b4p-12};
  static constexpr f64 wide[] = {
      0x1.03148b5f9261dp-2,  -0x1.15c084bb9e8dbp-3,  -0x1.85a15c58aa5cdp-5,  0x1.098366a5b3c52p-3,
      -0x1.e88b803a49e8p-4,  0x1.17ca28781becbp-4,   -0x1.8574c40b70979p-6,  0x1.4b884df32500ep-9,
      0x1.ef1bdcf27c402p-10, -0x1.98db468464105p-11, -0x1.b912491a73d9p-14,  0x1.0659619ac5959p-13,
      0x1.4c172e7cffa36p-18, -0x1.5125ea43cb79dp-16, -0x1.86f586ac9df26p-21, 0x1.d0a739263aed2p-19,
      0x1.7731b2cbe1ab2p-22, -0x1.4375c29bbb4dap-21, -0x1.1927734a263f1p-23, 0x1.832c61e594e35p-24,
      0x1.16738e6d9af03p-25, -0x1.12cc4d7f142f1p-27, -0x1.11a49669f9039p-28};
};
struct Ln2 {  // a constant, as a sum of parts
  static constexpr f32 single[] = {0x1.62e4p-1, 0x1.7f7d1cp-20};
  static constexpr f64 wide[] = {0x1.62e42fefa3p-1, 0x1.3de6af278ece6p-42};
};
struct Log2E {  // a constant, as a sum of parts
  static constexpr f32 single[] = {0x1.715476p+0, 0x1.4ae0cp-26};
  static constexpr f64 wide[] = {0x1.71547652b82fep+0, 0x1.777d0ffda0d24p-56};
};
struct Log10E {  // a constant, as a sum of parts
  static constexpr f32 single[] = {0x1.bcb7b2p-2, -0x1.5b235ep-27};
  static constexpr f64 wide[] = {0x1.bcb7b1526e50ep-2, 0x1.95355baaafad3p-57};
};
struct Log10Of2 {  // a constant, as a sum of parts
  static constexpr f32 single[] = {0x1.344p-2, 0x1.3509f8p-18};
  static constexpr f64 wide[] = {0x1.34413509f7p-2, 0x1.3fde623e2566bp-43};
};
struct TwoThirds {  // a constant, as a sum of parts
  static constexpr f32 single[] = {0x1.555556p-1, -0x1.555556p-26};
  static constexpr f64 wide[] = {0x1.5555555555555p-1, 0x1.5555555555555p-55};
};
struct HalfPi {  // a constant, as a sum of parts
  static constexpr f32 single[] = {0x1.921fb6p+0, -0x1.777a5cp-25, -0x1.ee59dap-50};
  static constexpr f64 wide[] = {0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54,
                                 -0x1.f1976b7ed8fbcp-110};
};
struct ShortHalfPi {  // a constant, as a sum of parts
  static constexpr f32 single[] = {0x1.921cp+0, 0x1.daap-15, 0x1.10b4p-30, 0x1.84698ap-48};
  static constexpr f64 wide[] = {0x1.921fb544p+0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69,
                                 0x1.b839a252049c1p-104};
};
}  // namespace opsmith
