//! Every parser, on seeded mutations of good input. None may panic or stall, and what one accepts must be usable.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use ulpine::io::{read_matrix_market, read_npy, write_npy};
use ulpine::{Arg, DType, Device, Error, Fused, SparseMatmul};
use ulpine_check::support::{Random, for_each_seed};
use ulpine_check::{Checked, Manifest, Stop, check};

use crate::{Folder, Ran};

/// Text that is hard for any parser: the edges of integers and floats, odd spaces and digits, and bytes that are not text.
const AWKWARD: &str = "0 1 -1 - + . 255 65536 2147483647 2147483648 4294967295 4294967296 9223372036854775807 \
    -9223372036854775808 18446744073709551615 18446744073709551616 1e999 1e-999 nan inf 0x \0 \r \n \t \u{a0} \u{feff} \
    é İ ٣ ² × 𝑥 \\ \" ' ( ) [ ] { } , : = * % #";

/// A sample after a few edits, each of which inserts, removes or repeats bytes or replaces a word.
fn mutant(random: &mut Random, samples: &[&[u8]], words: &[&str]) -> Vec<u8> {
    let mut bytes = random.one_of(samples).to_vec();
    for _ in 0..random.one_of(&[1, 1, 1, 2, 3, 6]) {
        let start = random.below(bytes.len() + 1);
        let end = bytes.len().min(start + random.below(12));
        let is_word = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
        let word = start - bytes[..start].iter().rev().take_while(is_word).count()
            ..start + bytes[start..].iter().take_while(is_word).count();
        let (range, new) = match random.below(8) {
            0 => (start..end, Vec::new()),
            1 => (start..bytes.len().min(start + 1), vec![random.bits() as u8]),
            2 => (start..start, bytes[start..end].repeat(random.one_of(&[1, 2, 60, 700]))),
            3 => (start..start, random.one_of(words).into()),
            _ => (word, random.one_of(words).into()),
        };
        bytes.splice(range, new);
    }
    bytes
}

/// Gives `tries` mutants to `parse`, which says whether each was accepted. `words` are the format's own, between spaces.
fn fuzz(tries: u64, samples: &[impl AsRef<[u8]>], words: &str, parse: impl Fn(&[u8]) -> Checked<bool>) {
    let samples = Vec::from_iter(samples.iter().map(AsRef::as_ref));
    let words = Vec::from_iter(AWKWARD.split(' ').chain(words.split(' ')).chain([" "]));
    assert!(samples.iter().all(|sample| parse(sample).unwrap()), "a sample was refused");
    let searched = for_each_seed(0..tries, |random| {
        let (bytes, start) = (mutant(random, &samples, &words), Instant::now());
        let parsed = catch_unwind(AssertUnwindSafe(|| parse(&bytes))).unwrap_or(Err(Stop::failed("it panicked")));
        let stalled = || Stop::failed("it stalled");
        let ended =
            parsed.and_then(|_| if start.elapsed() < Duration::from_secs(30) { Ok(()) } else { Err(stalled()) });
        ended.map_err(|stop| stop.at(bytes.escape_ascii()))
    });
    searched.unwrap();
}

/// What was parsed, or nothing if the input was refused as bad input should be.
fn accepted<T>(result: ulpine::Result<T>) -> Checked<Option<T>> {
    match result {
        Err(Error::Value(_) | Error::Type(_) | Error::Index(_)) => Ok(None),
        result => Ok(Some(result?)),
    }
}

#[test]
fn expressions() {
    let samples = [
        "tanh(a*b + c) ** 2 - 1.5e-3 / -a",
        "where(i < 3, i // 2 << 1, ~i % 7) & 0xff | (i ** 2), float16(a) >= c",
        "softmax(a * c, axis=-1) @ a + sum(a, (0, 1), keepdims=True)",
        "layer_norm(a, 1, eps=1e-5) + argmax(cumsum(b, 0)) * var(i, None)",
        "addcmul(a, b, rand_like(a, seed=7), value=pi), add(i, 1, alpha=2), dot(b, b), clip(i, 1, 2)",
    ];
    let functions = ulpine::expr::Function::ALL.iter().map(|function| function.name());
    let rest = "a b i c a b i c sum mean min argmin norm cumsum True None axis= keepdims= ** // << @ == <= & ~";
    let words = Vec::from_iter(functions.chain(DType::ALL.map(DType::name)).chain([rest; 4])).join(" ");
    let inputs = ["cpu", "sim:sm_90a"].map(|name| {
        let device = Device::open(name).unwrap();
        let a = device.upload(&ndarray::Array2::from_shape_fn((3, 3), |(i, j)| i as f32 - j as f32 / 2.0));
        (a.unwrap(), device.upload(&[0.5, -2.0, 9.0]).unwrap(), device.upload(&[0, -7, i32::MAX]).unwrap())
    });
    fuzz(3000, &samples, &words, |bytes| {
        let parsed = Fused::parse(&String::from_utf8_lossy(bytes), &["a", "b", "i", "c"]);
        let Some(fused) = accepted(parsed)? else { return Ok(false) };
        let [cpu, gpu] = inputs.each_ref().map(|(a, b, i)| {
            let results = accepted(fused.run(&[a.into(), b.into(), i.into(), Arg::from(0.5)]))?;
            Checked::Ok(results.map(|all| Vec::from_iter(all.iter().map(|each| (each.dtype(), each.shape().to_vec())))))
        });
        let (cpu, gpu) = (cpu?, gpu?);
        check!(cpu == gpu, "the CPU gives {cpu:?}, and a GPU {gpu:?}");
        Ok(cpu.is_some())
    });
}

#[test]
fn matrix_market_files() {
    let samples = [
        "%%MatrixMarket matrix coordinate real general\n% note\n3 2 3\n1 1 1.5\n3 2 -2D0\n1 2 4e1\n",
        "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 3\n",
        "%%MatrixMarket matrix array integer skew-symmetric\n3 3\n1\n2\n3\n",
        "%%MatrixMarket matrix array real general\n1 0\n",
    ];
    let words = "array coordinate real integer pattern complex general symmetric skew-symmetric hermitian 2 3 4";
    let folder = Folder::new();
    fuzz(3000, &samples, words, |bytes| {
        folder.write("a.mtx", bytes);
        let Some(matrix) = accepted(read_matrix_market(folder.path("a.mtx"), DType::F32))? else { return Ok(false) };
        let [rows, columns] = matrix.shape();
        if rows.max(columns) <= 1 << 16 {
            let product = SparseMatmul::new().run(&matrix, &Device::cpu().zeros_of(DType::F32, &[columns])?)?;
            check!(product.shape() == [rows], "the product has shape {:?}", product.shape());
        }
        Ok(true)
    });
}

#[test]
fn npy_files() {
    let samples = [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }",
        "{'descr': '>i2', 'fortran_order': True, 'shape': (3, 0, 2), }",
        "{'descr': '|b1', 'fortran_order': False, 'shape': (), }",
    ];
    let words = "f2 f8 u8 V2 c8 True False None descr shape 1j b'' \\x \\u \\N \\777 \\UFFFFFFFF 1_0 0o7 1, 0,";
    let folder = Folder::new();
    fuzz(3000, &samples, words, |header| {
        let length = (header.len() as u32 + 1).to_le_bytes();
        folder.write("a.npy", [b"\x93NUMPY\x03\0", &length[..], header, b"\n", &[7; 24]].concat());
        let Some(array) = accepted(read_npy(folder.path("a.npy")))? else { return Ok(false) };
        write_npy(folder.path("b.npy"), &array)?;
        let again = read_npy(folder.path("b.npy"))?;
        check!((again.dtype(), again.shape()) == (array.dtype(), array.shape()), "{array:?} came back as {again:?}");
        Ok(true)
    });
}

#[test]
fn manifests() {
    let samples =
        ["// Bring-up\nCopyTest gfx90a\nMatmul.Streams hip:.* sim:(gfx|sm_)[0-9]{2,3}a?\r\nCopyTest.Twice .*\n"];
    let cases = ulpine_check::cases();
    fuzz(300, &samples, r"// Matmul Sparse.Large / ^ $ | ? (?i) (?x) \w \b \pL {999} (?P<a>", |bytes| {
        let manifest = accepted(Manifest::parse(&String::from_utf8_lossy(bytes), &cases))?;
        let line = manifest.as_ref().and_then(|manifest| manifest.disabling_line("CopyTest.Twice", &Device::cpu()));
        check!(line.is_none_or(|line| line <= bytes.len()), "line {line:?} is past the end");
        Ok(manifest.is_some())
    });
}

#[test]
fn tuning_files() {
    let winner = r#"{"device": "H100", "compiler": "NVRTC 13.0", "operation": "matmul",
        "class": "float32 1024x1024x1024 fp32 runs", "kernel": "chains", "nanoseconds": 24500}"#;
    let release = env!("CARGO_PKG_VERSION");
    let sample =
        format!(r#"{{"format": "ulpine tuning", "version": 1, "release": "{release}", "winners": [{winner}]}}"#);
    let folder = Folder::new();
    fuzz(2000, &[sample], r#"null true "checksum":"0", \ud800 \n version kernel [] {}"#, |bytes| {
        folder.write("in.json", bytes);
        ulpine::tune::forget();
        let Some(loaded) = accepted(ulpine::tune::load(folder.path("in.json")))? else { return Ok(false) };
        let saved = ulpine::tune::save(folder.path("out.json"))?;
        let again = ulpine::tune::load(folder.path("out.json"))?;
        check!([saved, again] == [loaded; 2], "{loaded} winners were read, {saved} saved, and {again} read again");
        Ok(true)
    });
}

/// Shapes, device names, shards and levels, through the command itself.
#[test]
fn arguments() {
    let folder = Folder::new();
    for (command, sample) in [
        ("tune -o t.json --shape", "3x2x4x5,8X8x8"),
        ("info --device", "sim:sm_90a,seed=1,memory=4096"),
        ("check --list Twice --shard", "1/2"),
        ("info --precision", "tf32"),
    ] {
        fuzz(40, &[sample], "x cpu sim gfx942 ieee /", |bytes| {
            let code = Ran::of(folder.command(command).arg(String::from_utf8_lossy(bytes).replace('\0', ""))).code;
            check!(matches!(code, Some(0..=2)), "it ended with {code:?}");
            Ok(code == Some(0))
        });
    }
}
