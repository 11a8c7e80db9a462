//! Rust's operators, on tensors and variables.

use std::ops::{
    Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Rem, RemAssign, Sub, SubAssign,
};

use super::elementwise::arithmetic::{add, divide, floormod, multiply, negative, subtract};
use crate::{IntoTensor, Tensor, Variable};

macro_rules! operators {
    ($($Trait:ident $method:ident $Assign:ident $assign:ident => $op:ident;)*) => {$(
        operators!(@sides $Trait $method $op: Tensor, &Tensor, Variable, &Variable);

        impl<Rhs: IntoTensor> $Assign<Rhs> for Tensor {
            #[track_caller]
            fn $assign(&mut self, rhs: Rhs) {
                *self = $op(&*self, rhs);
            }
        }
    )*};
    (@sides $Trait:ident $method:ident $op:ident: $($Ours:ty),*) => {$(
        operators!(@one [Rhs: IntoTensor] $Trait $method $op: $Ours, Rhs);
        // With a second float or integer type on the left, `1.0 + x` would have no type.
        operators!(@one [] $Trait $method $op: f64, $Ours);
        operators!(@one [] $Trait $method $op: i32, $Ours);
    )*};
    (@one [$($generics:tt)*] $Trait:ident $method:ident $op:ident: $Lhs:ty, $Rhs:ty) => {
        impl<$($generics)*> $Trait<$Rhs> for $Lhs {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, rhs: $Rhs) -> Tensor {
                $op(self, rhs)
            }
        }
    };
}
operators! {
    Add add AddAssign add_assign => add;
    Sub sub SubAssign sub_assign => subtract;
    Mul mul MulAssign mul_assign => multiply;
    Div div DivAssign div_assign => divide;
    Rem rem RemAssign rem_assign => floormod;
}

macro_rules! negation {
    ($($Ours:ty),*) => {$(
        impl Neg for $Ours {
            type Output = Tensor;

            #[track_caller]
            fn neg(self) -> Tensor {
                negative(self)
            }
        }
    )*};
}
negation!(Tensor, &Tensor, Variable, &Variable);
