//! `#[derive(Traceable)]` and `#[derive(Nest)]`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Fields, GenericParam, Generics, Ident, Member, parse_quote};

use crate::tokens::mentions;

pub(crate) fn traceable(input: DeriveInput) -> syn::Result<TokenStream> {
    let this = Struct::new(input, quote!(::tapeflow::Traceable))?;
    let (name, (generics, arguments, clause)) = (&this.name, this.generics.split_for_impl());
    let values = this.with_parameters(quote!(Values));
    let into_values = this.rebuilt("into_values", quote!(self), quote!());
    let refill = this.rebuilt("refill", quote!(&self), quote!(next));
    let flatten = this.calls("flatten", quote!(&self), quote!(tensors));
    let describe = this.calls("describe", quote!(&self), quote!(layout));
    Ok(quote! {
        #[automatically_derived]
        #[allow(unused_variables)]
        impl #generics ::tapeflow::Traceable for #name #arguments #clause {
            type Values = #values;

            fn into_values(self) -> Self::Values {
                #into_values
            }

            fn flatten(&self, tensors: &mut ::std::vec::Vec<::tapeflow::Tensor>) {
                #(#flatten;)*
            }

            fn refill(&self, next: &mut dyn ::core::ops::FnMut() -> ::tapeflow::Tensor) -> Self {
                #refill
            }

            fn describe(&self, layout: &mut ::std::string::String) {
                #(#describe;)*
            }
        }

        #[automatically_derived]
        impl #generics ::tapeflow::derived::Argument<Self> for #name #arguments #clause {
            fn into_argument(self) -> Self {
                self
            }
        }

        impl #generics ::tapeflow::derived::Takes<Self> for #name #arguments #clause {}
        impl #generics ::tapeflow::derived::Takes<&Self> for #name #arguments #clause {}
    })
}

pub(crate) fn nest(input: DeriveInput) -> syn::Result<TokenStream> {
    let this = Struct::new(input, quote!(::tapeflow::Nest))?;
    let (name, (generics, arguments, clause)) = (&this.name, this.generics.split_for_impl());
    let tensors = this.with_parameters(quote!(Of<::tapeflow::Tensor>));
    let mapped = this.rebuilt("map_leaves", quote!(&self), quote!(convert));
    let visits = this.calls("visit_leaves", quote!(&self), quote!(visit));
    let (filling, leaf) = (quote!(::tapeflow::derived::Filling), quote!(::tapeflow::derived::Leaf));
    Ok(quote! {
        #[automatically_derived]
        #[allow(unused_variables)]
        impl #generics ::tapeflow::Nest for #name #arguments #clause {
            type Of<__T: #filling> = __T::Struct<#tensors>;

            fn map_leaves<__T: #filling>(
                &self,
                convert: &mut dyn ::core::ops::FnMut(#leaf<'_>) -> __T,
            ) -> Self::Of<__T> {
                __T::fill::<#tensors>(self, convert, |convert| #mapped)
            }

            fn visit_leaves<'__a>(
                &'__a self,
                visit: &mut dyn ::core::ops::FnMut(::core::option::Option<#leaf<'__a>>),
            ) {
                #(#visits;)*
            }
        }

        #[automatically_derived]
        impl #generics ::tapeflow::Sources for #name #arguments #clause {
            type Gradients = #tensors;

            fn collect(
                &self,
                answers: &mut ::tapeflow::derived::Answers,
            ) -> ::tapeflow::Result<Self::Gradients> {
                answers.all_required(self)
            }
        }
    })
}

/// A struct whose fields and type parameters all implement the trait that is being derived.
struct Struct {
    name: Ident,
    generics: Generics,
    fields: Fields,
    derived: TokenStream,
}

impl Struct {
    fn new(input: DeriveInput, derived: TokenStream) -> syn::Result<Self> {
        let DeriveInput { ident: name, mut generics, data, .. } = input;
        let Data::Struct(data) = data else {
            return Err(syn::Error::new(name.span(), "only a struct can derive this trait"));
        };
        generics.type_params_mut().for_each(|own| own.bounds.push(parse_quote!(#derived)));
        Ok(Self { name, generics, fields: data.fields, derived })
    }

    /// The struct's type, with the `associated` type of each type parameter in its place.
    fn with_parameters(&self, associated: TokenStream) -> TokenStream {
        let Self { name, derived, .. } = self;
        let arguments = self.generics.params.iter().map(|parameter| match parameter {
            GenericParam::Type(syn::TypeParam { ident, .. }) => {
                quote!(<#ident as #derived>::#associated)
            }
            GenericParam::Lifetime(syn::LifetimeParam { lifetime, .. }) => quote!(#lifetime),
            GenericParam::Const(syn::ConstParam { ident, .. }) => quote!(#ident),
        });
        quote!(#name<#(#arguments),*>)
    }

    /// A call of the trait's `method` on each field of `owner`.
    fn calls(&self, method: &str, owner: TokenStream, argument: TokenStream) -> Vec<TokenStream> {
        let call = |(field, member): (&syn::Field, Member)| {
            // With the type's span, a field that does not fit is the one that the compiler marks.
            let (ty, derived) = (&field.ty, &self.derived);
            let method = Ident::new(method, ty.span());
            quote_spanned!(ty.span()=> <#ty as #derived>::#method(#owner.#member, #argument))
        };
        self.fields.iter().zip(self.fields.members()).map(call).collect()
    }

    /// The struct that holds the results of the [`calls`](Self::calls).
    fn rebuilt(&self, method: &str, owner: TokenStream, argument: TokenStream) -> TokenStream {
        let (name, members) = (&self.name, self.fields.members());
        // A field of a fixed type must get that type again, and `Fits` says so if it does not.
        let fit = |(field, call): (&syn::Field, _)| {
            let ty = &field.ty;
            match self.generics.type_params().any(|own| mentions(quote!(#ty), &own.ident)) {
                true => call,
                false => quote_spanned! {ty.span()=>
                    ::tapeflow::derived::Fits::<#ty>::into_field(#call)
                },
            }
        };
        let values = self.fields.iter().zip(self.calls(method, owner, argument)).map(fit);
        quote!(#name { #(#members: #values,)* })
    }
}
