//! Finds which files of a crate import which.
//!
//! Every path is followed, through re-exports and globs, to the file that defines its item. Types
//! are not inferred, so a method call alone is not seen.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Item, UseTree};

/// A crate's source files, by their paths under `src`.
pub(crate) type Sources = BTreeMap<PathBuf, String>;

/// One item that the file `from` names and the file `to` defines.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Import {
    pub(crate) from: PathBuf,
    pub(crate) to: PathBuf,
    pub(crate) item: String,
    /// Whether `from` only passes the item on, with `pub use`.
    pub(crate) re_export: bool,
}

/// The imports between a crate's files, without those under `cfg(test)`.
pub(crate) fn imports(sources: &Sources) -> BTreeSet<Import> {
    let root = if sources.contains_key(Path::new("lib.rs")) { "lib.rs" } else { "main.rs" };
    let mut reader = Reader { sources, at: Place::default(), found: Crate::default() };
    reader.read(root.into());

    let mut imports = BTreeSet::new();
    for (place, path, re_export) in &reader.found.mentions {
        for target in reader.found.resolve(&place.module, path, &mut Vec::new()) {
            if let Target::Item(to, item) = target
                && to != place.file
            {
                let from = place.file.clone();
                imports.insert(Import { from, to, item, re_export: *re_export });
            }
        }
    }
    imports
}

/// A path's segments, as in `["crate", "engine", "Tensor"]`.
type Segments = Vec<String>;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    file: PathBuf,
    module: Segments,
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<Segments, Module>,
    /// Each path in the source, and whether it stands in a `pub use`.
    mentions: BTreeSet<(Place, Segments, bool)>,
}

#[derive(Default)]
struct Module {
    file: PathBuf,
    defines: BTreeSet<String>,
    /// The words given to macros in item position, any of which they may define.
    may_define: BTreeSet<String>,
    /// What each `use` brings in, under its new name. A glob's name is `*`.
    uses: Vec<(String, Segments)>,
}

enum Target {
    Module(Segments),
    Item(PathBuf, String),
}

impl Crate {
    /// All that `path` may mean in `module`. A name can be a module and a function at once.
    fn resolve(&self, module: &[String], path: &[String], open: &mut Vec<Segments>) -> Vec<Target> {
        let Some((name, before)) = path.split_last() else {
            return vec![Target::Module(module.to_vec())];
        };
        let (mut modules, mut items) = (Vec::new(), Vec::new());
        for target in self.resolve(module, before, open) {
            match target {
                Target::Module(module) => modules.push(module),
                item => items.push(item),
            }
        }
        // What follows an item, such as a variant or a method, belongs to that item.
        if modules.is_empty() {
            return items;
        }
        modules.iter().flat_map(|module| self.look_up(module, name, open)).collect()
    }

    /// `open` holds the look-ups that are under way, since globs may refer to each other.
    fn look_up(&self, path: &[String], name: &str, open: &mut Vec<Segments>) -> Vec<Target> {
        match name {
            "crate" => return vec![Target::Module(Vec::new())],
            "self" => return vec![Target::Module(path.to_vec())],
            "super" => return vec![Target::Module(path[..path.len().saturating_sub(1)].to_vec())],
            _ => {}
        }
        let (module, child) = (&self.modules[path], [path, &[name.to_owned()]].concat());
        let item = || Target::Item(module.file.clone(), name.to_owned());
        let mut found = Vec::from_iter(module.defines.contains(name).then(item));
        if self.modules.contains_key(&child) {
            found.push(Target::Module(child.clone()));
        }
        if open.contains(&child) {
            return found;
        }

        open.push(child);
        let named = |name| module.uses.iter().filter(move |(new_name, _)| new_name == name);
        found.extend(named(name).flat_map(|(_, used)| self.resolve(path, used, open)));
        if found.is_empty() && named(name).next().is_none() {
            for (_, glob) in named("*") {
                for target in self.resolve(path, glob, open) {
                    if let Target::Module(other) = target {
                        found.extend(self.look_up(&other, name, open));
                    }
                }
            }
            if found.is_empty() && module.may_define.contains(name) {
                found.push(item());
            }
        }
        open.pop();
        found
    }
}

struct Reader<'a> {
    sources: &'a Sources,
    at: Place,
    found: Crate,
}

impl Reader<'_> {
    fn read(&mut self, file: PathBuf) {
        let source = self.sources.get(&file).unwrap_or_else(|| panic!("{file:?} is missing"));
        let syntax = syn::parse_file(source).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        self.at.file = file;
        self.module();
        self.visit_file(&syntax);
    }

    fn module(&mut self) -> &mut Module {
        let new = || Module { file: self.at.file.clone(), ..Module::default() };
        self.found.modules.entry(self.at.module.clone()).or_insert_with(new)
    }

    fn mention(&mut self, path: Segments, re_export: bool) {
        self.found.mentions.insert((self.at.clone(), path, re_export));
    }

    fn read_use(&mut self, tree: &UseTree, before: &[String], re_export: bool) {
        let with = |name: &syn::Ident| [before, &[name.to_string()]].concat();
        let (name, path) = match tree {
            UseTree::Path(path) => return self.read_use(&path.tree, &with(&path.ident), re_export),
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.read_use(tree, before, re_export));
            }
            UseTree::Name(used) if used.ident == "self" => (before.last().cloned(), before.into()),
            UseTree::Name(used) => (Some(used.ident.to_string()), with(&used.ident)),
            UseTree::Rename(used) => (Some(used.rename.to_string()), with(&used.ident)),
            UseTree::Glob(_) => (Some("*".to_owned()), before.into()),
        };
        self.module().uses.extend(name.map(|name| (name, path.clone())));
        self.mention(path, re_export);
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        if is_for_tests(item) {
            return;
        }
        let name = match item {
            Item::Const(item) => Some(&item.ident),
            Item::Enum(item) => Some(&item.ident),
            Item::Fn(item) => Some(&item.sig.ident),
            Item::Macro(item) => item.ident.as_ref(),
            Item::Static(item) => Some(&item.ident),
            Item::Struct(item) => Some(&item.ident),
            Item::Trait(item) => Some(&item.ident),
            Item::Type(item) => Some(&item.ident),
            Item::Union(item) => Some(&item.ident),
            _ => None,
        };
        self.module().defines.extend(name.map(ToString::to_string));
        if let Item::Macro(syn::ItemMacro { ident: None, mac: call, .. }) = item {
            let words = paths_in(call.tokens.clone()).concat().into_iter();
            let names = words.filter(|word| syn::parse_str::<syn::Ident>(word).is_ok());
            self.module().may_define.extend(names);
        }
        visit::visit_item(self, item);
    }

    fn visit_impl_item(&mut self, item: &syn::ImplItem) {
        if !is_for_tests(item) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let outer = self.at.clone();
        self.at.module.push(item.ident.to_string());
        if item.content.is_some() {
            self.module();
            visit::visit_item_mod(self, item);
        } else {
            let folder = PathBuf::from_iter(&self.at.module);
            let file = folder.with_extension("rs");
            self.read(if self.sources.contains_key(&file) { file } else { folder.join("mod.rs") });
        }
        self.at = outer;
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.read_use(&item.tree, &[], !matches!(item.vis, syn::Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mention(path.segments.iter().map(|part| part.ident.to_string()).collect(), false);
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        paths_in(call.tokens.clone()).into_iter().for_each(|path| self.mention(path, false));
        visit::visit_macro(self, call);
    }
}

fn is_for_tests(item: &impl ToTokens) -> bool {
    let start = item.to_token_stream().into_iter();
    let mut attributes = start.take_while(|token| !matches!(token, TokenTree::Ident(_)));
    attributes.any(|token| {
        let text = token.to_string().replace(' ', "");
        text == "[cfg(test)]" || text.starts_with("[cfg(all(test,")
    })
}

/// The paths in a macro's tokens, which `syn` leaves unparsed. Fields, methods, metavariables and
/// attributes are left out.
fn paths_in(tokens: TokenStream) -> Vec<Segments> {
    let (mut paths, mut marks) = (Vec::<Segments>::new(), String::new());
    for token in tokens {
        match token {
            TokenTree::Punct(mark) => {
                marks.push(mark.as_char());
                continue;
            }
            TokenTree::Ident(word) => match (marks.as_str(), paths.last_mut()) {
                ("::", Some(path)) => path.push(word.to_string()),
                (marks, _) if marks == "." || (marks.ends_with('$') && word != "crate") => {}
                _ => paths.push(vec![word.to_string()]),
            },
            TokenTree::Group(_) if marks.ends_with('#') => {}
            TokenTree::Group(group) => {
                // In `a::{b, c}`, the inner paths go on from the outer one.
                let before = paths.last().filter(|_| marks == "::").cloned().unwrap_or_default();
                let inner = paths_in(group.stream()).into_iter();
                paths.extend(inner.map(|path| [before.clone(), path].concat()));
            }
            TokenTree::Literal(_) => {}
        }
        marks.clear();
    }
    paths
}
