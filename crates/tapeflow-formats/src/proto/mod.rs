//! TensorFlow's protocol buffers, as far as tapeflow uses them.
//!
//! Decoding drops the fields that are not declared here, so a file that must keep them is copied
//! and not encoded again. A choice among fields is declared as optional fields, which is the same
//! on the wire.

mod event;
mod example;
mod graph;
mod meta_graph;
mod objects;
mod tensor;
pub mod text;

pub use event::*;
pub use example::*;
pub use graph::*;
pub use meta_graph::*;
pub use objects::*;
pub use prost::Message;
pub use prost::bytes::Bytes;
pub use tensor::*;

/// Declares messages. A field is its number, its name, its Rust type and its form on the wire.
macro_rules! messages {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($tag:tt $field:ident: [$($type:tt)+] as ($($wire:tt)+),)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name {$(
            #[doc = concat!("Field ", stringify!($tag), ".")]
            #[prost($($wire)+, tag = $tag)]
            pub $field: $($type)+,
        )*}
    )*};
}

use messages;
