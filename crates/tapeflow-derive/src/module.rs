//! `#[derive(Module)]`.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Field, Fields, Ident, Member, Type, parse_quote};

use crate::tokens::mentions;

pub(crate) fn expand(mut input: DeriveInput) -> syn::Result<TokenStream> {
    let variants: Vec<(TokenStream, &Fields)> = match &input.data {
        Data::Struct(data) => vec![(quote!(Self), &data.fields)],
        Data::Enum(data) => {
            let variants = data.variants.iter().map(|variant| (&variant.ident, &variant.fields));
            variants.map(|(name, fields)| (quote!(Self::#name), fields)).collect()
        }
        Data::Union(_) => return Err(syn::Error::new(input.span(), "a union cannot be a Module")),
    };

    let (mut visiting, mut copying) = (Vec::new(), Vec::new());
    let mut visited_types = TokenStream::new();
    for (path, fields) in variants {
        let (mut bindings, mut visits, mut copies) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
            let name = match &member {
                Member::Named(name) => name.unraw().to_string(),
                Member::Unnamed(position) => position.index.to_string(),
            };
            // With the type's span, a field that is no module is the one that the compiler marks.
            let binding = format_ident!("field_{index}", span = field.ty.span());
            bindings.push(quote!(#member: ref #binding));
            if is_skipped(field)? {
                copies
                    .push(quote!(#member: derived::Skipped(#binding, #name).clone_field(copier)?));
                continue;
            }
            let child = quote_spanned!(field.ty.span()=> #binding);
            visits.push(quote!(visit(#name, #child);));
            copies.push(quote!(#member: derived::copy_field(#name, #child, copier)?));
            field.ty.to_tokens(&mut visited_types);
        }
        let pattern = quote!(#path { #(#bindings,)* });
        visiting.push(quote!(#pattern => { #(#visits)* }));
        copying.push(quote! {
            #pattern => ::core::result::Result::Ok(derived::Copied::new(#path { #(#copies,)* })),
        });
    }

    let copy_with = (!may_be_unsized(&input)).then(|| {
        quote! {
            #[allow(unused_variables, unused_imports)]
            fn copy_with(
                &self,
                copier: &mut ::tapeflow::derived::Copier,
            ) -> ::tapeflow::Result<::tapeflow::derived::Copied>
            where
                Self: 'static,
            {
                use ::tapeflow::derived::{self, NotClone as _};
                match *self { #(#copying)* }
            }
        }
    });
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
                match *self { #(#visiting)* }
            }

            #copy_with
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

/// Whether a struct's last field has no size, so that no copy of the struct can be written.
fn may_be_unsized(input: &DeriveInput) -> bool {
    let Data::Struct(data) = &input.data else { return false };
    let is_relaxed = |name: &Ident| {
        let bounds = input.generics.type_params().filter(|own| own.ident == *name);
        let clauses = input.generics.where_clause.iter().flat_map(|clause| &clause.predicates);
        let mut all = bounds.map(|own| quote!(#own)).chain(clauses.map(|own| quote!(#own)));
        all.any(|own| mentions(own.clone(), name) && own.to_string().contains('?'))
    };
    match data.fields.iter().last().map(|field| &field.ty) {
        Some(Type::Slice(_) | Type::TraitObject(_)) => true,
        Some(Type::Path(last)) => {
            last.path.get_ident().is_some_and(|name| name == "str" || is_relaxed(name))
        }
        _ => false,
    }
}
