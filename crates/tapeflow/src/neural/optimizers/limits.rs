//! The ranges that options must be in. Each check takes the option's name and its value.

use crate::Result;
use crate::engine::error::ensure;

macro_rules! limits {
    ($($check:ident: |$x:ident| $holds:expr, $range:literal;)*) => {$(
        pub(super) fn $check(name: &str, $x: f64) -> Result<()> {
            ensure!($holds, InvalidArgument, "{name} cannot be {}: it must be {}", $x, $range);
            Ok(())
        }
    )*};
}

limits! {
    finite: |x| x.is_finite(), "finite";
    not_negative: |x| x >= 0.0 && x.is_finite(), "finite and at least 0";
    not_positive: |x| x <= 0.0 && x.is_finite(), "finite and at most 0";
    positive: |x| x > 0.0 && x.is_finite(), "finite and above 0";
    below_one: |x| (0.0..1.0).contains(&x), "at least 0 and below 1";
    share: |x| (0.0..=1.0).contains(&x), "from 0 to 1";
    positive_share: |x| x > 0.0 && x <= 1.0, "above 0 and at most 1";
    sum_of_squares: |x| (0.0..=f32::MAX.into()).contains(&x), "at least 0 and fit an f32";
}
