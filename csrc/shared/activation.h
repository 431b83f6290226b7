// The activation functions, which every device numbers alike.
#pragma once

namespace leadout {

enum class Activation { Silu, Relu, Gelu, GeluTanh, Tanh, Sigmoid };

}  // namespace leadout
