//! The macro that makes element-wise ops out of the rows of a table.
//!
//! A row holds an op's function, its formula for each class of dtype, and its gradient:
//!
//! ```text
//! /// The doc comment.
//! pub fn divide(x, y) -> z as Div, cost 2 {
//!     real => x / y,
//!     complex => quotient(x, y),
//! } gradient {
//!     |dz, y| dz / y,
//!     |dz, y, z| -dz * z / y,
//! }
//! ```
//!
//! - `cost` is the kernel's time for one element, where an addition takes 1.
//! - A formula is Rust code, in which the arguments are elements of type `T`. The classes are
//!   `bool`, `signed`, `unsigned`, `real`, `complex` and `string` (as codes). Its type is the
//!   result's.
//! - The formulas for `bool`, `signed` and `real` also run on a GPU, so they keep to the functions
//!   of `expression.rs`. One that needs more starts with `#[cpu]`, and falls back on a GPU.
//! - A `real` formula is compiled for each instruction set. One that cannot gain from that, since it
//!   calls scalar code, starts with `#[scalar]` in place of `#[cpu]`.
//! - `kernels K` after the cost names ready-made kernels for `real`. A formula for that class is
//!   then for a GPU alone, and starts with `#[gpu]`.
//! - There is one gradient for each argument, or none at all. After the incoming gradient, it names
//!   the arguments and the result that it reads, and a tape keeps just those. Broadcasting is
//!   undone, and the dtype restored, for it. For complex numbers it multiplies by the plain
//!   derivative; the conjugations that TensorFlow's convention needs are applied around it. It
//!   never sees half precision, which `half.rs` widens for it.
//! - The row's name is that of TensorFlow's op, unless `export { |x, y| .. }` before the gradient
//!   says how to export it.
//! - `check f` before the braces has `f` vet the values of integer inputs first.

use tapeflow_kernels::map::{Kernel, Map};

use crate::{DType, Element};

/// Pairs a kernel with the dtype of its function's result.
pub(super) fn typed<T, U: Element, const N: usize, const HOT: bool, F: Fn([T; N]) -> U>(
    kernel: &'static Map<T, N, HOT, F>,
) -> (&'static dyn Kernel, DType)
where
    Map<T, N, HOT, F>: Kernel,
{
    (kernel, U::DTYPE)
}

/// Defines the functions and the rows of a table, in a file beside this one.
macro_rules! rows {
    ($(
        $(#[$doc:meta])*
        $visibility:vis fn $function:ident $arguments:tt -> $result:ident as $row:ident,
            cost $cost:literal $(, kernels $kernels:ident)? $(, check $check:path)? {
            $($(#[$place:ident])? $($class:ident)|+ => $formula:expr,)*
        } $(export { |$($operand:ident),+| $export:expr })? gradient {
            $(|$dy:ident $(, $read:ident)*| $rule:expr,)*
        }
    )*) => {$(
        rows!(@function $(#[$doc])* $visibility $function $arguments $row);

        #[allow(non_upper_case_globals, unused_variables, reason = "a formula may ignore its input")]
        pub(crate) static $row: super::Row = {
            rows!(@operands Operand $arguments $result);
            super::Row {
                name: stringify!($row),
                cost: $cost,
                check: rows!(@optional $($check)?),
                kernel: |dtype| {
                    $(match dtype {
                        $crate::DType::F32 => return Some(($kernels.single, dtype)),
                        $crate::DType::F64 => return Some(($kernels.double, dtype)),
                        _ => {}
                    })?
                    $(rows!(@kernels $($place)? [$($class)+] dtype $arguments $formula);)*
                    None
                },
                expression: |dtype| {
                    $(rows!(@expression $($place)? [$($class)+] dtype $arguments $formula);)*
                    None
                },
                export: rows!(@optional $(|inputs| {
                    let [$($operand),+] = inputs else { unreachable!("an input for each name") };
                    $export
                })?),
                partials: &[$(super::Partial {
                    keeps: $crate::op::Keep::NOTHING $(.union(Operand::$read.keep()))*,
                    rule: |op, $dy| {
                        $(let $read = &Operand::$read.read(op);)*
                        $rule
                    },
                }),*],
            }
        };
    )*};

    (@function $(#[$doc:meta])* $visibility:vis $function:ident ($x:ident) $row:ident) => {
        $(#[$doc])*
        #[track_caller]
        $visibility fn $function($x: impl $crate::IntoTensor) -> $crate::Tensor {
            $row.apply(&mut [$x.into_tensor()])
        }
    };
    (
        @function $(#[$doc:meta])* $visibility:vis $function:ident ($x:ident, $y:ident) $row:ident
    ) => {
        $(#[$doc])*
        #[track_caller]
        $visibility fn $function(
            $x: impl $crate::IntoTensor,
            $y: impl $crate::IntoTensor,
        ) -> $crate::Tensor {
            use $crate::engine::tensor::{Unseen, alike};
            $row.apply(&mut alike(Unseen($x), Unseen($y)))
        }
    };

    // An enum of the names that a gradient may read, which knows where a tape keeps each.
    (@operands $Operand:ident ($($argument:ident),+) $result:ident) => {
        #[allow(dead_code, non_camel_case_types)]
        enum $Operand { $($argument,)+ $result }

        #[allow(dead_code)]
        impl $Operand {
            const fn keep(self) -> $crate::op::Keep {
                match self {
                    Self::$result => $crate::op::Keep::output(0),
                    argument => $crate::op::Keep::input(argument as usize),
                }
            }

            fn read(self, op: &$crate::op::Backward) -> $crate::Tensor {
                match self {
                    Self::$result => op.output(0),
                    argument => op.input(argument as usize),
                }
            }
        }
    };

    (@optional) => { None };
    (@optional $value:expr) => { Some($value) };

    // The formula with numbers for its arguments: a kernel for each dtype of a class.
    (@kernels gpu $($rest:tt)*) => {};
    (@kernels scalar [real] $($rest:tt)*) => { rows!(@each [F32 f32, F64 f64] $($rest)*) };
    (@kernels $(cpu)? [$($class:ident)+] $dtype:ident $arguments:tt $formula:expr) => {
        $(rows!(@$class $dtype $arguments $formula);)+
    };
    (@bool $dtype:ident ($($argument:ident),+) $formula:expr) => {
        rows!(@each [Bool u8] $dtype ($($argument),+) { $(let $argument = $argument != 0;)+ $formula })
    };
    (@string $($rest:tt)*) => { rows!(@each [String u32] $($rest)*) };
    (@signed $($rest:tt)*) => { rows!(@each [I8 i8, I16 i16, I32 i32, I64 i64] $($rest)*) };
    (@unsigned $($rest:tt)*) => { rows!(@each [U8 u8, U16 u16, U32 u32, U64 u64] $($rest)*) };
    (@real $($rest:tt)*) => { rows!(@each [F32 f32, F64 f64] $($rest)*, true) };
    (@complex $($rest:tt)*) => {
        rows!(@each [Complex64 $crate::Complex<f32>, Complex128 $crate::Complex<f64>] $($rest)*)
    };
    (@each $types:tt $dtype:ident $arguments:tt $formula:expr) => {
        rows!(@each $types $dtype $arguments $formula, false)
    };
    (
        @each [$($variant:ident $type:ty),+] $dtype:ident $arguments:tt $formula:expr, $hot:literal
    ) => {$(
        if $dtype == $crate::DType::$variant {
            type T = $type;
            return Some(rows!(@kernel T $hot $arguments $formula));
        }
    )+};
    (@kernel $T:ident $hot:literal ($($argument:ident),+) $formula:expr) => {
        super::table::typed(const {
            &tapeflow_kernels::map::Map::<$T, _, $hot, _>::new(
                #[inline(always)]
                |[$($argument),+]| $formula,
            )
        })
    };

    // The formula with expressions for its arguments: a tree, which is built on first use.
    (@expression cpu $($rest:tt)*) => {};
    (@expression scalar $($rest:tt)*) => {};
    (@expression $(gpu)? [$($class:ident)+] $dtype:ident $arguments:tt $formula:expr) => {
        $(rows!(@tree $class $dtype $arguments $formula);)+
    };
    (@tree bool $($rest:tt)*) => { rows!(@tree [Bool] $($rest)*) };
    (@tree signed $($rest:tt)*) => { rows!(@tree [I8 I16 I32 I64] $($rest)*) };
    (@tree real $($rest:tt)*) => { rows!(@tree [F32 F64] $($rest)*) };
    (@tree $other_class:ident $($rest:tt)*) => {};
    (@tree [$($variant:ident)+] $dtype:ident ($($argument:ident),+) $formula:expr) => {
        if matches!($dtype, $($crate::DType::$variant)|+) {
            type T = super::Expression;
            #[allow(clippy::needless_borrows_for_generic_args, reason = "numbers need them")]
            static TREE: std::sync::LazyLock<T> = std::sync::LazyLock::new(|| {
                let [$($argument),+] = T::arguments();
                $formula
            });
            return Some(*TREE);
        }
    };
}
pub(super) use rows;
