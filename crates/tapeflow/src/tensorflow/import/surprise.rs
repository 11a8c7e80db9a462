//! What a trace assumes of a graph, and only a run can refute. A compiled call that fails for one
//! of these reasons starts again node by node.

use crate::Error;

pub(super) const UNEVEN: &str = "the elements of a traced list differ in shape";
pub(super) const ANIMATED: &str =
    "a traced function takes an image to have three axes, but a GIF has one more for its frames";

pub(super) fn is_surprise(error: &Error) -> bool {
    [UNEVEN, ANIMATED].iter().any(|surprise| error.message().starts_with(surprise))
}
