//! RE2's patterns and rewrites, on Rust's engine.
//!
//! The two syntaxes differ in what is punctuation and in what `\w` and its kin match. So a pattern
//! is written again, with each literal as its number and each such class spelled out.

use std::sync::{Arc, LazyLock};

use regex_automata::meta::{Cache, Regex};
use regex_automata::util::captures::Captures;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input};

use super::{measured, quoted, rewritten};
use crate::engine::error::{bail, error};
use crate::engine::graph::LruCache;
use crate::engine::tensor::Pool;
use crate::{Result, Tensor};

pub(super) fn full_matches(x: &Tensor, pattern: &[u8]) -> Result<Tensor> {
    let regex = compiled(pattern, true)?;
    measured(x, |string| Ok(regex.is_match(Input::new(string).anchored(Anchored::Yes))))
}

pub(super) fn replaced(
    x: &Tensor,
    pattern: &[u8],
    rewrite: &[u8],
    is_global: bool,
) -> Result<Tensor> {
    let regex = compiled(pattern, false)?;
    let pieces = pieces(rewrite, regex.captures_len())?;
    let has_groups = pieces.iter().any(|piece| matches!(piece, Piece::Group(1..)));
    let push = |string: &[u8], cache: &mut Cache, groups: &mut Captures, pool: &mut Pool| {
        // `copied` is also where the last match ended, if there was one.
        let (mut from, mut copied, mut has_matched) = (0, 0, false);
        while from <= string.len() && (is_global || !has_matched) {
            let input = Input::new(string).range(from..);
            let found = if has_groups {
                regex.search_captures_with(cache, &input, groups);
                groups.get_match()
            } else {
                regex.search_with(cache, &input)
            };
            let Some(found) = found else { break };
            if found.is_empty() && has_matched && found.start() == copied {
                let next = string[from..].get(..4).unwrap_or(&string[from..]).utf8_chunks().next();
                from += next.and_then(|next| next.valid().chars().next()).map_or(1, char::len_utf8);
                continue;
            }
            pool.write(&string[copied..found.start()])?;
            for piece in &pieces {
                pool.write(match piece {
                    Piece::Text(text) => text,
                    Piece::Group(0) => &string[found.range()],
                    Piece::Group(group) => groups.get_group(*group).map_or(&[], |own| &string[own]),
                })?;
            }
            (from, copied, has_matched) = (found.end(), found.end(), true);
        }
        pool.push(&string[copied..])
    };
    rewritten(x, &|run, pool| {
        let (mut cache, mut groups) = (regex.create_cache(), regex.create_captures());
        run.for_each(&mut |string| push(string, &mut cache, &mut groups, pool))
    })
}

enum Piece<'a> {
    Text(&'a [u8]),
    Group(usize),
}

/// The parts of a `rewrite`, for a pattern that has `groups` with the whole match.
fn pieces(rewrite: &[u8], groups: usize) -> Result<Vec<Piece<'_>>> {
    let (mut pieces, mut rest) = (Vec::new(), rewrite);
    while let Some(at) = rest.iter().position(|&byte| byte == b'\\') {
        let escaped = match rest.get(at + 1) {
            Some(b'\\') => Piece::Text(b"\\"),
            Some(digit @ b'0'..=b'9') if usize::from(digit - b'0') < groups => {
                Piece::Group((digit - b'0').into())
            }
            _ => bail!(
                InvalidArgument,
                "a backslash in the rewrite {} names no group of the pattern",
                quoted(rewrite)
            ),
        };
        pieces.extend([Piece::Text(&rest[..at]), escaped]);
        rest = &rest[at + 2..];
    }
    pieces.push(Piece::Text(rest));
    Ok(pieces)
}

/// The engine for `pattern`. If it `is_whole`, a match must end where the string does.
fn compiled(pattern: &[u8], is_whole: bool) -> Result<Arc<Regex>> {
    static RECENT: LazyLock<LruCache<(Vec<u8>, bool), Regex>> = LazyLock::new(LruCache::default);
    let invalid = |reason: &dyn ToString| {
        let reason = reason.to_string();
        let reason = reason.lines().last().unwrap_or_default().trim_start_matches("error: ");
        error!(InvalidArgument, "{} is not a valid pattern: {reason}", quoted(pattern))
    };
    RECENT.get(&(pattern.to_vec(), is_whole), || {
        let text = translated(str::from_utf8(pattern).map_err(|error| invalid(&error))?);
        let config = syntax::Config::new().utf8(false);
        let mut tree = syntax::parse_with(&text, &config).map_err(|error| invalid(&error))?;
        if is_whole {
            use regex_syntax::hir::{Hir, Look};
            tree = Hir::concat(vec![tree, Hir::look(Look::End)]);
        }
        // A class of Unicode is larger here than in RE2, which allows a thousand repeats of one.
        let config = Regex::config().utf8_empty(false).nfa_size_limit(Some(1 << 27));
        let built = Regex::builder().configure(config).build_from_hir(&tree);
        built.map_err(|error| invalid(&error))
    })
}

fn literal(char: char) -> String {
    format!("\\x{{{:x}}}", u32::from(char))
}

fn translated(mut rest: &str) -> String {
    let mut out = String::new();
    while let Some(char) = take_char(&mut rest) {
        out += &match char {
            '\\' if take_prefix(&mut rest, "Q") => {
                let (text, later) = rest.split_once("\\E").unwrap_or((rest, ""));
                rest = later;
                text.chars().map(literal).collect()
            }
            '\\' => escape(&mut rest),
            '[' => class(&mut rest),
            '{' if !starts_with_counts(rest) => literal(char),
            _ => char.into(),
        };
    }
    out
}

fn take_char(rest: &mut &str) -> Option<char> {
    rest.chars().next().inspect(|char| *rest = &rest[char.len_utf8()..])
}

fn take_prefix(rest: &mut &str, prefix: &str) -> bool {
    rest.strip_prefix(prefix).map(|later| *rest = later).is_some()
}

/// Takes the text up to and with the first `end`.
fn take_through<'a>(rest: &mut &'a str, end: &str) -> &'a str {
    let (taken, later) = rest.split_at(rest.find(end).map_or(rest.len(), |at| at + end.len()));
    *rest = later;
    taken
}

/// Whether a brace before `rest` starts a repetition. Any other brace is a literal.
fn starts_with_counts(rest: &str) -> bool {
    let after = |text: &str| text.trim_start_matches(|c: char| c.is_ascii_digit()).len();
    let later = &rest[rest.len() - after(rest)..];
    let last = later.strip_prefix(',').map_or(later, |most| &most[most.len() - after(most)..]);
    let has_leading_zero = |count: &str| count.len() > 1 && count.starts_with('0');
    let counts = &rest[..rest.len() - last.len()];
    later.len() < rest.len() && last.starts_with('}') && !counts.split(',').any(has_leading_zero)
}

/// Takes what follows a backslash.
fn escape(rest: &mut &str) -> String {
    let Some(char) = take_char(rest) else { return "\\".into() };
    let is_octal = |c: char| c.is_digit(8);
    let spelled =
        |members: &str| format!("[{}{members}]", if char.is_uppercase() { "^" } else { "" });
    match char {
        'd' | 'D' => spelled("0-9"),
        'w' | 'W' => spelled("0-9A-Za-z_"),
        's' | 'S' => spelled(r"\t\n\f\r "),
        'b' | 'B' => format!("(?-u:\\{char})"),
        'C' => "(?s-u:.)".into(),
        // RE2's other characters are only those that are assigned.
        'p' | 'P' if take_prefix(rest, "C") || take_prefix(rest, "{C}") => {
            spelled(r"\p{Cc}\p{Cf}\p{Co}")
        }
        'p' | 'P' if take_prefix(rest, "{^") => {
            format!("\\{}{{{}", if char == 'p' { 'P' } else { 'p' }, take_through(rest, "}"))
        }
        'p' | 'P' | 'x' if rest.starts_with('{') => format!("\\{char}{}", take_through(rest, "}")),
        'p' | 'P' | 'x' => {
            let name = (0..if char == 'x' { 2 } else { 1 }).filter_map(|_| take_char(rest));
            format!("\\{char}{}", name.collect::<String>())
        }
        '0'..='7' if char == '0' || rest.starts_with(is_octal) => {
            let more = (0..2).map_while(|_| rest.starts_with(is_octal).then(|| take_char(rest))?);
            let digits = [char].into_iter().chain(more).filter_map(|digit| digit.to_digit(8));
            format!("\\x{{{:x}}}", digits.fold(0, |code, digit| code * 8 + digit))
        }
        _ if char.is_ascii() && !char.is_ascii_alphanumeric() => literal(char),
        _ => format!("\\{char}"),
    }
}

/// Takes what follows the bracket that opens a class.
fn class(rest: &mut &str) -> String {
    let member = |rest: &mut &str| match take_char(rest) {
        Some('\\') => escape(rest),
        other => other.map(literal).unwrap_or_default(),
    };
    let mut out = String::from(if take_prefix(rest, "^") { "[^" } else { "[" });
    // A bracket that comes first is a member.
    let start = out.len();
    while !rest.is_empty() {
        if out.len() > start && take_prefix(rest, "]") {
            return out + "]";
        }
        if rest.starts_with("[:") && rest[2..].contains(":]") {
            out += take_through(rest, ":]");
            continue;
        }
        let first = member(rest);
        out += &first;
        let is_one = !["[", "\\p", "\\P"].iter().any(|set| first.starts_with(set));
        if is_one && !rest.starts_with("-]") && take_prefix(rest, "-") {
            out = out + "-" + &member(rest);
        }
    }
    out
}
