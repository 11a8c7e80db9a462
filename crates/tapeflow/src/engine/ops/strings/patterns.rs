//! Regular expressions, in RE2's syntax. They need the feature `regex`, and take time linear in the
//! length of a string for each match.

use super::one_for_each;
#[cfg(feature = "regex")]
use super::re2::{full_matches, replaced};
use crate::engine::op::Routine;
use crate::{DType, IntoTensor, Tensor};

/// Each string with every match of `pattern` replaced by `rewrite`, in which `\1` to `\9` stand for
/// the groups, and `\0` for the match. As in RE2, `\w`, `\d`, `\s` and `\b` know only ASCII; `\pL`
/// is any letter.
///
/// ```
/// let words = tapeflow::strings::regex_replace("Hi,<br/>Zoë!", r"<[^>]+>|[^\pL]", " ");
/// assert_eq!(words.scalar::<String>()?, "Hi  Zoë ");
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn regex_replace(
    x: impl IntoTensor,
    pattern: impl IntoTensor,
    rewrite: impl IntoTensor,
) -> Tensor {
    replacing(true).apply([x.into_tensor(), pattern.into_tensor(), rewrite.into_tensor()])
}

/// Takes strings, a pattern and a rewrite.
pub(crate) fn replacing(is_global: bool) -> Routine {
    let kernel =
        move |x: &[Tensor]| Ok(vec![replaced(&x[0], x[1].string()?, x[2].string()?, is_global)?]);
    Routine::new("RegexReplace", one_for_each(DType::String), kernel)
        .attr("replace_global", is_global)
}

/// Whether the whole of each string matches `pattern`, which is as for [`regex_replace`].
#[track_caller]
pub fn regex_full_match(x: impl IntoTensor, pattern: impl IntoTensor) -> Tensor {
    let kernel = |x: &[Tensor]| Ok(vec![full_matches(&x[0], x[1].string()?)?]);
    Routine::new("RegexFullMatch", one_for_each(DType::Bool), kernel)
        .apply([x.into_tensor(), pattern.into_tensor()])
}

#[cfg(not(feature = "regex"))]
fn replaced(_: &Tensor, _: &[u8], _: &[u8], _: bool) -> crate::Result<Tensor> {
    Err(crate::engine::error::feature_is_off("regex"))
}

#[cfg(not(feature = "regex"))]
fn full_matches(_: &Tensor, _: &[u8]) -> crate::Result<Tensor> {
    Err(crate::engine::error::feature_is_off("regex"))
}
