//! The programs that fix the public API. They are kept to the letter, so nothing reformats them.

#![allow(clippy::needless_borrows_for_generic_args)]

#[rustfmt::skip]
mod eager;
#[rustfmt::skip]
mod files;
#[rustfmt::skip]
mod graph;
