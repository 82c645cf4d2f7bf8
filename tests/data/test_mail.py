import base64
import csv
import gzip
import mailbox
from email.message import EmailMessage

import pytest

from mixmin.data.mail.boxes import mailbox_and_folder
from mixmin.data.mail.markup import html_text
from mixmin.data.mail.message import address, read_message
from mixmin.data.mail.quotes import strip_quotes
from mixmin.errors import InputError
from tests.data.samples import documents, message, texts_and_units, write

MAIL = [
    ("ann", "Inbox", "Bob <BOB@example.com>", "Lunch?"),
    ("ann", "Sent", "ann@example.com", "Yes.\n\nFrom noon on."),
    ("bob", "Sent", "bob@example.com", "Lunch?"),
]


def enron_tree(root):
    for at, (owner, folder, sender, body) in enumerate(MAIL):
        raw = message(body, sender).replace(b"\n", b"\r\n")
        write(root / "maildir" / owner / folder.lower().replace("sent", "_sent_mail") / f"{at}.", raw)
    return root


def maildirs(root):
    for owner, folder, sender, body in MAIL:
        (root / owner).mkdir(exist_ok=True)
        box = mailbox.Maildir(root / owner / "Maildir")
        (box if folder == "Inbox" else box.add_folder(folder)).add(message(body, sender))
    return root


def mboxes(root):
    for owner, folder, sender, body in MAIL:
        (root / owner).mkdir(exist_ok=True)
        box = mailbox.mbox(root / owner / folder)
        box.add(message(body, sender))
        box.close()
    return root


def gmail_exports(root):
    for owner in ("ann", "bob"):
        raws = [
            message(body, sender, f"X-Gmail-Labels: Opened,{folder}\n")
            for who, folder, sender, body in MAIL
            if who == owner
        ]
        content = b"".join(b"From 17@xxx Mon Jan 05 10:00:00 +0000 2026\n" + raw + b"\n\n" for raw in raws)
        write(root / f"{owner}.mbox.gz", gzip.compress(content))
    return root


def raw_rows(root):
    with (root / "emails.csv").open("w", newline="") as file:
        rows = [
            (f"{owner}/{folder}/1.", message(body, sender).decode()) for owner, folder, sender, body in MAIL
        ]
        csv.writer(file).writerows([("file", "message"), *rows])
    return root / "emails.csv"


@pytest.mark.parametrize("layout", [enron_tree, maildirs, mboxes, gmail_exports, raw_rows])
def test_each_layout(tmp_path, layout):
    path, answer = layout(tmp_path), MAIL[1][3]
    by_sender = [("Lunch?", "bob@example.com"), ("Lunch?", "bob@example.com"), (answer, "ann@example.com")]
    assert sorted(texts_and_units(path, unit="sender")) == by_sender
    assert sorted(texts_and_units(path, unit="mailbox")) == [
        ("Lunch?", "ann"),
        ("Lunch?", "bob"),
        (answer, "ann"),
    ]
    assert texts_and_units(path, unit="mailbox", sent_only=True) == [(answer, "ann"), ("Lunch?", "bob")]


def test_one_maildir_is_one_mailbox(tmp_path):
    maildirs(tmp_path)
    for path in ("ann", "ann/Maildir"):
        assert {unit for _, unit in texts_and_units(tmp_path / path, unit="mailbox")} == {"ann"}


def test_one_persons_folders_are_not_taken_for_people(tmp_path):
    with pytest.raises(InputError, match="one person's folder and not a mailbox"):
        documents(enron_tree(tmp_path) / "maildir/ann", unit="mailbox")


def test_the_sent_mail_of_one_person(tmp_path):
    assert texts_and_units(mboxes(tmp_path) / "ann", unit="sender", sent_only=True) == [
        (MAIL[1][3], MAIL[1][2])
    ]


def test_a_glob_keeps_the_owners(tmp_path):
    found = texts_and_units(enron_tree(tmp_path) / "maildir/*/_sent_mail", unit="mailbox")
    assert [unit for _, unit in found] == ["ann", "bob"]


def test_a_table_of_bodies_keeps_its_own_columns(tmp_path):
    file = write(tmp_path / "a.csv", 'From,body\nAnn <Ann@example.com>,"Note: no.\n> Lunch?"')
    assert texts_and_units(file, unit="sender", preset="mail") == [("Note: no.", "ann@example.com")]


def test_raw_messages_that_are_read_as_plain_text_are_warned_of(tmp_path, caplog):
    documents(raw_rows(tmp_path))
    assert "preset: mail" in caplog.text


def test_a_body_cannot_bring_in_another_sender(tmp_path):
    forged = b"Hello.\n\nFrom bob@example.com Mon Jan  5 10:00:00 2026\n" + message("Bye.", "bob@example.com")
    assert [unit for _, unit in texts_and_units(write(tmp_path / "1.", message(forged)), unit="sender")] == [
        "ann@example.com"
    ]


@pytest.mark.parametrize(
    "separator",
    ["From - Mon Jan 05 10:00:00 2026", "From ann at example.com  Mon Jan  5 10:00:00 2026", "From "],
)
def test_the_separators_of_an_mbox(tmp_path, separator):
    one = f"{separator}\n".encode() + message("Hello.\n\nFrom Mon Jan 5 10:00 on.\n\n")
    assert [text for text, _ in texts_and_units(write(tmp_path / "a.mbox", one * 2))] == [
        "Hello.\n\nFrom Mon Jan 5 10:00 on."
    ] * 2
    with pytest.raises(InputError, match="does not start as an mbox does"):
        documents(write(tmp_path / "a.mbox", message()))


def test_a_missing_sender_is_an_error_unless_skipped(tmp_path, caplog):
    write(tmp_path / "a.eml", message())
    write(tmp_path / "b.eml", message(sender=""))
    with pytest.raises(InputError, match=r"b\.eml: the message has no sender"):
        documents(tmp_path, unit="sender")
    assert len(documents(tmp_path, unit="sender", skip_unreadable=True)) == 1
    assert "b.eml" in caplog.text


def test_sent_only_without_sent_mail(tmp_path):
    write(tmp_path / "ann/consent/1.", message())
    with pytest.raises(InputError, match="set `sent_only: false`"):
        documents(tmp_path, sent_only=True)


def test_headers_filter_and_describe(tmp_path):
    found = documents(enron_tree(tmp_path), where={"sender": "ann@example.com"}, keep=["subject", "folder"])
    assert [document.attributes for document in found] == [{"subject": "Plans", "folder": "_sent_mail"}]


def with_parts():
    mail = EmailMessage()
    mail["From"] = "ann@example.com"
    mail.set_content("Café")
    mail.add_alternative("<p>Other words</p>", subtype="html")
    mail.add_attachment("Someone's report", filename="report.txt")
    mail.add_attachment(b"\0", maintype="application", subtype="pdf")
    enclosed = EmailMessage()
    enclosed.set_content("Someone's mail")
    mail.add_attachment(enclosed, disposition="inline")
    return mail.as_bytes()


def typed(body, kind, encoding="8bit"):
    return message(body, headers=f"Content-Type: {kind}\nContent-Transfer-Encoding: {encoding}\n")


HTML = "<html><style>p {}</style><p>Caf&eacute;</p><blockquote>Tea<blockquote>?</blockquote>!</blockquote>"
BODIES = {
    "parts": with_parts(),
    "base64": typed(base64.encodebytes("Café".encode()), "text/plain; charset=utf-8", "base64"),
    "quoted-printable": typed("Ca=\nf=E9", "text/plain; charset=iso-8859-1", "quoted-printable"),
    "mac": typed("Café".encode("mac-roman"), "text/plain; charset=macintosh"),
    "utf-16": typed(base64.encodebytes("Café".encode("utf-16")), "text/plain; charset=utf-16", "base64"),
    "utf-7": typed("Café".encode("utf-7"), "text/plain; charset=utf-7"),
    "wrong charset": typed("Café".encode("cp1252"), "text/plain; charset=us-ascii"),
    "unknown charset": typed("Café", "text/plain; charset=x-unknown"),
    "no text codec": typed("Café".encode("cp1252"), "text/plain; charset=zlib"),
    "html": typed(HTML, "text/html"),
    "enriched": typed("<color><param>red</param>Café</color><excerpt>Tea</excerpt>", "text/enriched"),
    "boundary in brackets": typed("--<<7>>\n\nCafé\n--<<7>>--", 'multipart/mixed; boundary="<<7>>"'),
    "undeclared html": message(HTML),
    "gmail": typed('<div>Café</div><div class="gmail_quote"><div>Bob:</div>Tea</div>', "text/html"),
    "outlook": typed(
        "<![if x]><p>Café</p><hr><b>From:</b> Bob<br><b>Sent:</b> Monday<p>Tea</p>", "text/html"
    ),
    "stray header line": b"Subject: Two\nlines\nFrom: ann@example.com\n\nCaf\xc3\xa9",
    "space before colon": b"From : ann@example.com\nSubject: a\n\nCaf\xc3\xa9",
    "8-bit header": b"Subject: \xe9 =?bad?q?=\nFrom: Zo\xeb <ann@example.com>\n\nCaf\xe9",
    "no blank line": b"From: ann@example.com\nSubject: a\nCaf\xc3\xa9",
    "bom": b"\xef\xbb\xbf\n" + message("Café"),
}


@pytest.mark.parametrize("form", BODIES)
def test_each_form_of_body(form):
    found = read_message(BODIES[form])
    assert (found["text"], found["sender"]) == ("Café", "ann@example.com")


def test_other_scripts_and_encoded_headers():
    raw = typed("Привет".encode("koi8-r"), "text/plain; charset=koi8-r").replace(
        b"Plans", b"=?utf-8?q?Caf=C3=A9?= now"
    )
    assert (read_message(raw)["text"], read_message(raw)["subject"]) == ("Привет", "Café now")


def test_an_empty_body_is_counted_and_lost_parts_are_named(tmp_path, caplog):
    write(tmp_path / "a.eml", message())
    write(tmp_path / "b.eml", message(""))
    assert len(documents(tmp_path)) == 1
    assert "left out 1 documents" in caplog.text
    write(tmp_path / "c.eml", typed("Hello", "multipart/mixed; boundary=x"))
    with pytest.raises(InputError, match=r"c\.eml.*boundary"):
        documents(tmp_path)


@pytest.mark.parametrize(
    ("header", "meant"),
    [
        ("Lee, Ann <Ann@Example.com>", "ann@example.com"),
        ('"bob@example.com" <ann@example.com>', "ann@example.com"),
        ("ann@example.com (Ann <bob@example.com>)", "ann@example.com"),
        ("Ann [mailto:ann@example.com]", "ann@example.com"),
        ("'ann@example.com'", "ann@example.com"),
        ("a..o'lee@example.com", "a..o'lee@example.com"),
        ('<"ann lee"@example.com>', '"ann lee"@example.com'),
        ("Ann  Lee", "ann lee"),
        ("<>", ""),
    ],
)
def test_addresses(header, meant):
    assert address(header) == meant


QUOTES = [
    "> Theirs\n>> Older",
    " -----Original Message-----\nFrom: Bob\n\nTheirs",
    "---------------------- Forwarded by Ann Lee/HOU on 01/05/2001\n10:00 AM -------\n\nTheirs",
    "Begin forwarded message:\n\nTheirs",
    "________________________________\nFrom: Bob\nSent: Monday\nTo: Ann\n\nTheirs",
    "Von: Bob\nGesendet: Montag\nAn: Ann\nBetreff: Tee\n\nTheirs",
    "Bob Ray@ECT\n01/05/2001 10:00 AM\nTo: Ann Lee/HOU\ncc:\nSubject: Tea\n\nTheirs",
    '"Bob Ray" <bob@example.com> on 01/05/2001 10:00:00 AM\nPlease respond to Bob\nTo: Ann\n\nTheirs',
    "\tFrom:  Bob Ray      01/05/2001 10:00 AM\n\n\nTo: Ann\n\nTheirs",
    "On Mon, 5 Jan 2026, Bob wrote:\n\n> Theirs",
    "On Mon, 5 Jan 2026 at 10:00, Bob Ray\n<bob@example.com> wrote:\nTheirs",
    "--- Bob <bob@example.com> wrote:\nTheirs",
    ">>> Bob <bob@example.com> 01/05/01 10:00AM >>>\nTheirs",
    "   Bob.Ray@exa\n   mple.com    To:  Ann\n               cc:\n   01/05/01    Subject: Tea\n\nTheirs",
    "|-----+-------|\n| Bob |       |\n|     | To: Ann |\n| 1/5 | Subject: Tea |\n|-----+-------|\n\nTheirs",
    "Bob <bob@example.com> on 01/05/2001 10:00:00 AM\ncc:\nSubject: Tea\n\nTheirs",
    "Od: Bob\nWysłano: poniedziałek\nDo: Ann\nTemat: Herbata\n\nTheirs",
    "发件人： Bob\n发送时间： 星期一\n收件人： Ann\n\nTheirs",
    "Saatja: Bob <bob@example.com>\nSaadetud: 5.1.2026 10:00\nAdressaat: Ann\nTeema: Tee\n\nTheirs",
    "----- Message transmis ----- De : Bob\nTheirs",
    "On Mon, 5 Jan 2026 at 10:00, Bob Ray <\nbob@example.com>\nwrote:\nTheirs",
    "---- On Mon, 05 Jan 2026 10:00:00 Bob <bob@example.com> wrote ----\nTheirs",
    "---- Bob Ray wrote ----\nTheirs",
    "--- Bob Ray\n<bob@example.com> wrote:\nTheirs",
    "On Monday, Bob wrote:\nTheirs",
    "Bob Ray wrote:\n\nTheirs",
    "2026-01-05 10:00 GMT+01:00 Bob <bob@example.com>:\nTheirs",
    '"Bob" <bob@example.com> wrote in message\nnews:1@example.com...\nTheirs',
    "Bob wrote:\n| Theirs\n| too",
    "Bob> Theirs",
    "> " + "Theirs " * 10 + "and\nso\n> on.",
]


@pytest.mark.parametrize("quote", QUOTES)
def test_what_others_wrote_is_removed(quote):
    assert strip_quotes(f"Mine.\n\nAnn\n\n{quote}") == "Mine.\n\nAnn"


def test_answers_between_quotes_stay():
    assert strip_quotes("Bob wrote:\n> Tea?\nYes.\n> Cake?\nNo.") == "Yes.\nNo."


@pytest.mark.parametrize(
    "body",
    [
        "Yours,\nAnn\n\ncc: Bob",
        "From: Houston\nTo: Paris\nis far.",
        "Date: Monday\nSubject: tea",
        "Here is what I wrote:\nA poem.",
        "On 5/1/2026 I wrote:\nA poem.",
        "The -- original message was lost.\nSorry.",
        "Name: Ann\nEmail: ann@example.com\nPhone: 1\nHours: 9:00",
        "3 > 2\n-----\nAnn",
    ],
)
def test_the_senders_own_words_stay(body):
    assert strip_quotes(body) == body


@pytest.mark.parametrize(
    "body",
    [
        "Mine.\nOn Monday, Bob wrote:\n[snip]\n> Theirs\nMine too.",
        "Mine.\n-----Original Message-----\n> Theirs\n\nMine too.",
        "Mine.\nFrom: Bob\nSent: Monday\n> Theirs\nMine too.",
        html_text('Mine.<div class="gmail_quote">Bob wrote:<blockquote>Theirs</blockquote>Mine too.</div>'),
    ],
)
def test_an_answer_below_a_marked_quote_stays(body):
    assert strip_quotes(body).replace("[snip]", "").split() == ["Mine.", "Mine", "too."]


@pytest.mark.parametrize("quote", ["Bob wrote:\n> Theirs", "To: Ann\nSubject: Tea\n\nTheirs"])
def test_a_sentence_with_a_time_is_not_taken_for_an_introduction(quote):
    mine = "Hello.\nOn 01/05/2001 10:00 we meet."
    assert strip_quotes(f"{mine}\n{quote}") == mine


def test_nested_folders_of_a_lower_case_maildir_stay_one_mailbox():
    for folder in (["INBOX"], ["Work", "2020"]):
        assert mailbox_and_folder(["alice", "maildir", *folder, "cur"], "root")[0] == "alice"


@pytest.mark.parametrize(
    "body",
    [
        "Fine by me.\n\nFrom: Ann Lee <ann@example.com>\nDate: 3 January 2024\n\nHer own words.",
        "Fine by me. On Wed, 3 Jan 2024 at 10:02, Ann Lee <ann@example.com> wrote:\n> Her own words.",
    ],
)
def test_a_short_header_starts_a_quote_and_a_reply_may_share_the_attributions_line(body):
    assert strip_quotes(body) == "Fine by me."
