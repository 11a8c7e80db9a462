//! The derive macros for tapeflow's traits. Use them through the `tapeflow` crate.

#![forbid(unsafe_code)]

mod module;
mod structure;
mod tokens;

use proc_macro::TokenStream;
use syn::DeriveInput;

/// Implements `Module` by visiting each field under its name, except those marked
/// `#[module(skip)]`.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: TokenStream) -> TokenStream {
    derive(input, module::expand)
}

/// Implements `Traceable` for a struct whose fields all are.
#[proc_macro_derive(Traceable)]
pub fn derive_traceable(input: TokenStream) -> TokenStream {
    derive(input, structure::traceable)
}

/// Implements `Nest` and `Sources` for a struct whose fields are all nests.
#[proc_macro_derive(Nest)]
pub fn derive_nest(input: TokenStream) -> TokenStream {
    derive(input, structure::nest)
}

fn derive(
    input: TokenStream,
    expand: fn(DeriveInput) -> syn::Result<proc_macro2::TokenStream>,
) -> TokenStream {
    syn::parse(input).and_then(expand).unwrap_or_else(syn::Error::into_compile_error).into()
}
