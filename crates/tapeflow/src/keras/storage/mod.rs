//! Where a file keeps what.

pub(super) mod by_order;
pub(super) mod by_path;
pub(super) mod contents;
