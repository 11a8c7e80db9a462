//! The script of a code point, by ICU's numbers. The tables are those of the feature `regex`.

use crate::Result;

/// The script of each of `codes`, or -1 for what is no code point.
#[cfg(feature = "regex")]
pub(super) fn of(codes: &[i32]) -> Result<Vec<i32>> {
    use regex_syntax::hir::{Class, HirKind};
    use std::sync::LazyLock;

    const UNKNOWN: i32 = 103;
    /// Each script's name in ISO 15924, in the order of the numbers. Dashes have no code points.
    const NAMES: &str = "\
        Zyyy Zinh Arab Armn Beng Bopo Cher Copt Cyrl Dsrt Deva Ethi Geor Goth Grek Gujr Guru \
        Hani Hang Hebr Hira Knda Kana Khmr Laoo Latn Mlym Mong Mymr Ogam Ital Orya Runr Sinh \
        Syrc Taml Telu Thaa Thai Tibt Cans Yiii Tglg Hano Buhd Tagb Brai Cprt Limb Linb Osma \
        Shaw Tale Ugar ---- Bugi Glag Khar Sylo Talu Tfng Xpeo Bali Batk ---- Brah Cham ---- \
        ---- ---- ---- Egyp ---- ---- ---- Hmng Hung ---- Java Kali ---- ---- Lepc Lina Mand \
        ---- Mero Nkoo Orkh Perm Phag Phnx Miao ---- ---- ---- ---- ---- ---- Vaii ---- Xsux \
        ---- ---- Cari ---- Lana Lyci Lydi Olck Rjng Saur Sgnw Sund ---- Mtei Armi Avst Cakm \
        ---- Kthi Mani Phli Phlp ---- Prti Samr Tavt ---- ---- Bamu Lisu ---- Sarb Bass Dupl \
        Elba Gran ---- ---- Mend Merc Narb Nbat Palm Sind Wara ---- ---- Mroo Nshu Shrd Sora \
        Takr Tang ---- Hluw Khoj Tirh Aghb Mahj Ahom Hatr Modi Mult Pauc Sidd Adlm Bhks Marc \
        Newa Osge ---- ---- ---- Gonm Soyo Zanb Dogr Gong Maka Medf Rohg Sogd Sogo Elym Hmnp \
        Nand Wcho Chrs Diak Kits Yezi Cpmn Ougr Tnsa Toto Vith Kawi Nagm ---- Gara Gukh Krai \
        Onao Sunu Todr Tutg";
    static RANGES: LazyLock<Vec<[i32; 3]>> = LazyLock::new(|| {
        let mut all = Vec::new();
        for (name, number) in NAMES.split(' ').zip(0..) {
            let class = regex_syntax::parse(&format!(r"\p{{Script={name}}}"));
            if let Ok(HirKind::Class(Class::Unicode(class))) = class.map(|own| own.into_kind()) {
                all.extend(class.iter().map(|own| [own.start() as i32, own.end() as i32, number]));
            }
        }
        all.sort_unstable();
        all
    });
    let script = |&code: &i32| match RANGES[..RANGES.partition_point(|own| own[0] <= code)].last() {
        _ if !(0..=char::MAX as i32).contains(&code) => -1,
        Some(&[_, last, number]) if code <= last => number,
        _ => UNKNOWN,
    };
    Ok(codes.iter().map(script).collect())
}

#[cfg(not(feature = "regex"))]
pub(super) fn of(_: &[i32]) -> Result<Vec<i32>> {
    Err(crate::engine::error::feature_is_off("regex"))
}
