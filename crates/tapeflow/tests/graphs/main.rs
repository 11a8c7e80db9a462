//! Traced functions, control flow, sessions, and the forms of derivative that are built on them.

#[path = "../common/mod.rs"]
mod prelude;

mod control;
mod derivatives;
mod functions;
mod programs;
mod scale;
mod sessions;
