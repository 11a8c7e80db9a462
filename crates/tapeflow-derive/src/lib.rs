//! The derive macro for `tapeflow::Module`. Use it through the `tapeflow` crate.

#![forbid(unsafe_code)]

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Field, Fields, Ident, Member, parse_macro_input, parse_quote};

/// Implements `Module` by visiting each field under its name, except those marked
/// `#[module(skip)]`.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    expand(input).unwrap_or_else(syn::Error::into_compile_error).into()
}

fn expand(mut input: DeriveInput) -> syn::Result<TokenStream> {
    let variants: Vec<(TokenStream, &Fields)> = match &input.data {
        Data::Struct(data) => vec![(quote!(Self), &data.fields)],
        Data::Enum(data) => {
            let variants = data.variants.iter().map(|variant| (&variant.ident, &variant.fields));
            variants.map(|(name, fields)| (quote!(Self::#name), fields)).collect()
        }
        Data::Union(_) => return Err(syn::Error::new(input.span(), "a union cannot be a Module")),
    };

    let (mut arms, mut visited_types) = (Vec::new(), TokenStream::new());
    for (path, fields) in variants {
        let (mut bindings, mut visits) = (Vec::new(), Vec::new());
        for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
            if is_skipped(field)? {
                continue;
            }
            let name = match &member {
                Member::Named(name) => name.unraw().to_string(),
                Member::Unnamed(position) => position.index.to_string(),
            };
            // With the type's span, a field that is no module is the one that the compiler marks.
            let binding = format_ident!("field_{index}", span = field.ty.span());
            bindings.push(quote!(#member: ref #binding));
            let child = quote_spanned!(field.ty.span()=> #binding);
            visits.push(quote!(visit(#name, #child);));
            field.ty.to_tokens(&mut visited_types);
        }
        arms.push(quote!(#path { #(#bindings,)* .. } => { #(#visits)* }));
    }

    for parameter in input.generics.type_params_mut() {
        if mentions(visited_types.clone(), &parameter.ident) {
            parameter.bounds.push(parse_quote!(::tapeflow::Module));
        }
    }
    let (name, (generics, arguments, clause)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #generics ::tapeflow::Module for #name #arguments #clause {
            #[allow(unused_variables)]
            fn children(
                &self,
                visit: &mut dyn ::core::ops::FnMut(&str, &dyn ::tapeflow::Module),
            ) {
                match *self { #(#arms)* }
            }
        }
    })
}

fn is_skipped(field: &Field) -> syn::Result<bool> {
    let mut skipped = false;
    for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("module")) {
        attribute.parse_nested_meta(|option| {
            skipped = option.path.is_ident("skip");
            if skipped { Ok(()) } else { Err(option.error("the only option is `skip`")) }
        })?;
    }
    Ok(skipped)
}

fn mentions(tokens: TokenStream, name: &Ident) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == *name,
        TokenTree::Group(group) => mentions(group.stream(), name),
        _ => false,
    })
}
