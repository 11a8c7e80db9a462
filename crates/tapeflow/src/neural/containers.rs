//! The standard library's types as modules.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use super::copying::{Copied, Copier};
use super::module::{Address, Module, SlotKeeper, copy_boxed, copy_part};
use crate::engine::nest::for_tuples;
use crate::{DType, Result, Variable};

macro_rules! without_variables {
    ($($type:ty),*) => {$(
        impl Module for $type {
            fn children(&self, _: &mut dyn FnMut(&str, &dyn Module)) {}

            fn copy_with(&self, _: &mut Copier) -> Result<Copied> {
                Ok(Copied::boxed::<Self>(self.to_owned().into()))
            }
        }
    )*};
}
without_variables!(
    (),
    bool,
    i8,
    i16,
    i32,
    i64,
    isize,
    u8,
    u16,
    u32,
    u64,
    usize,
    f32,
    f64,
    str,
    String,
    DType
);

macro_rules! pointers {
    ($($type:ty { $($more:item)* })*) => {$(
        impl<M: Module + ?Sized> Module for $type {
            fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
                M::children(self, visit);
            }

            fn as_variable(&self) -> Option<&Variable> {
                M::as_variable(self)
            }

            fn as_slot_keeper(&self) -> Option<&dyn SlotKeeper> {
                M::as_slot_keeper(self)
            }

            fn address(&self) -> Address {
                M::address(self)
            }

            fn named_variables(&self) -> Vec<(String, Variable)> {
                M::named_variables(self)
            }

            $($more)*
        }
    )*};
}
pointers!(&M {});

macro_rules! owning_pointers {
    ($($type:ty),*) => {$(
        pointers!($type {
            fn copy_with(&self, copier: &mut Copier) -> Result<Copied>
            where
                Self: 'static,
            {
                Ok(Copied::new(Self::from(copy_boxed::<M>(&**self, copier)?)))
            }
        });
    )*};
}
owning_pointers!(Box<M>, Rc<M>, Arc<M>);

impl<M: Module> Module for Option<M> {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.iter().for_each(|module| module.children(visit));
    }

    fn as_variable(&self) -> Option<&Variable> {
        self.as_ref()?.as_variable()
    }

    fn as_slot_keeper(&self) -> Option<&dyn SlotKeeper> {
        self.as_ref()?.as_slot_keeper()
    }

    fn address(&self) -> Address {
        self.as_ref().map_or((0, "None"), M::address)
    }

    fn copy_with(&self, copier: &mut Copier) -> Result<Copied>
    where
        Self: 'static,
    {
        let copy = self.as_ref().map(|module| copy_boxed::<M>(module, copier)).transpose()?;
        Ok(Copied::new(copy.map(|module| *module)))
    }
}

macro_rules! lists {
    ($([$($generics:tt)*] $type:ty: $from_vec:expr;)*) => {$(
        impl<M: Module, $($generics)*> Module for $type {
            fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
                for (index, module) in self.iter().enumerate() {
                    visit(&index.to_string(), module);
                }
            }

            fn copy_with(&self, copier: &mut Copier) -> Result<Copied>
            where
                Self: 'static,
            {
                let copy = |(index, module)| copy_part(index, module, copier);
                let copies = self.iter().enumerate().map(copy).collect::<Result<Vec<_>>>()?;
                Ok(Copied::boxed::<Self>($from_vec(copies)))
            }
        }
    )*};
}
lists! {
    [] [M]: Vec::into_boxed_slice;
    [] Vec<M>: Box::new;
    [const N: usize] [M; N]: |copies: Vec<M>| copies.try_into().ok().expect("the array's length");
}

/// Copies a map of `M`s. A module's keys need not be `Clone`, so the usual types are tried in turn.
macro_rules! copy_map {
    ($kind:ident, $map:ident, $copier:ident) => {
        copy_map!($kind, $map, $copier, String, &str, usize, u32, u64, i32, i64)
    };
    ($kind:ident, $map:ident, $copier:ident, $($key:ty),*) => {{
        $(if let Some(map) = ($map as &dyn Any).downcast_ref::<$kind<$key, M>>() {
            return copy_entries::<$kind<$key, M>, _, _>(map, $copier);
        })*
        Err($copier.refusal::<Self>("only a plain map with strings or integers as keys can be"))
    }};
}

fn copy_entries<'a, Map, K, M>(
    entries: impl IntoIterator<Item = (&'a K, &'a M)>,
    copier: &mut Copier,
) -> Result<Copied>
where
    Map: FromIterator<(K, M)> + 'static,
    K: Clone + Display + 'a,
    M: Module + 'static,
{
    let copy = |(key, module): (&K, &M)| Ok((key.clone(), copy_part(key, module, copier)?));
    entries.into_iter().map(copy).collect::<Result<Map>>().map(Copied::new)
}

impl<K: Display, M: Module> Module for BTreeMap<K, M> {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.iter().for_each(|(key, module)| visit(&key.to_string(), module));
    }

    fn copy_with(&self, copier: &mut Copier) -> Result<Copied>
    where
        Self: 'static,
    {
        copy_map!(BTreeMap, self, copier)
    }
}

/// Visits its entries in the order of their keys.
impl<K: Display + Ord, M: Module, S> Module for HashMap<K, M, S> {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.iter().collect::<BTreeMap<_, _>>().children(visit);
    }

    fn copy_with(&self, copier: &mut Copier) -> Result<Copied>
    where
        Self: 'static,
    {
        copy_map!(HashMap, self, copier)
    }
}

macro_rules! tuple {
    ($($part:ident $field:tt),*) => {
        impl<$($part: Module),*> Module for ($($part,)*) {
            fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
                $(visit(stringify!($field), &self.$field);)*
            }

            fn copy_with(&self, copier: &mut Copier) -> Result<Copied>
            where
                Self: 'static,
            {
                Ok(Copied::new(($(copy_part($field, &self.$field, copier)?,)*)))
            }
        }
    };
}
for_tuples!(tuple);
