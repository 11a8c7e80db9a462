//! Operations on the bits of integers.

use super::rows;

rows! {
    /// The bits that are set in both.
    pub fn bitwise_and(x, y) -> z as BitwiseAnd, cost 1 {
        signed | unsigned => x & y,
    } gradient {}

    /// The bits that are set in either.
    pub fn bitwise_or(x, y) -> z as BitwiseOr, cost 1 {
        signed | unsigned => x | y,
    } gradient {}

    /// The bits that are set in exactly one.
    pub fn bitwise_xor(x, y) -> z as BitwiseXor, cost 1 {
        signed | unsigned => x ^ y,
    } gradient {}

    /// The bits that are not set.
    pub fn invert(x) -> y as Invert, cost 1 {
        signed | unsigned => !x,
    } gradient {}

    /// `x << y`, with `y` clamped between 0 and one less than the number of bits.
    pub fn left_shift(x, y) -> z as LeftShift, cost 1 {
        #[cpu] signed | unsigned => x << y.clamp(0, (T::BITS - 1) as T),
    } gradient {}

    /// `x >> y`, which keeps the sign, with `y` clamped as for [`left_shift`].
    pub fn right_shift(x, y) -> z as RightShift, cost 1 {
        #[cpu] signed | unsigned => x >> y.clamp(0, (T::BITS - 1) as T),
    } gradient {}
}
