# Reshapes a reference page, from Markdown to Markdown, for a terminal: the first sentence becomes
# NAME, tables become lists, and links name the page or the file that they lead to.

function trim(text) {
    gsub(/^ +| +$/, "", text)
    return text
}

# `path` is relative to the source, which lies one folder below docs/.
function reference(label, path,    page) {
    sub(/#.*/, "", path)
    if (path == "")
        return label
    if (path ~ /^[a-z]+:/)
        return label " <" path ">"
    if (path !~ /^\.\.\//)
        path = "../" (section == 1 ? "commands/" : "libraries/") path
    page = path
    sub(/\.md$/, "", page)
    if (sub(/^\.\.\/commands\/verbena$/, "verbena", page) || sub(/^\.\.\/commands\//, "verbena-", page))
        page = "**" page "**(1)"
    else if (sub(/^\.\.\/libraries\//, "lib", page))
        page = "**" page "**(3)"
    else if (sub(/^\.\.\/\.\.\//, "", path) || sub(/^\.\./, "docs", path))
        return label " (*" path "*)"
    return label ~ /^`?(lib)?verbena|^`[a-z]+`$/ ? page : label " (" page ")"
}

function unlink(text,    done, before, after, link, middle) {
    while (match(text, /\[[^][]+\]\([^()]+\)/)) {
        before = substr(text, 1, RSTART - 1)
        after = substr(text, RSTART + RLENGTH)
        link = substr(text, RSTART + 1, RLENGTH - 2)
        middle = index(link, "](")
        done = done before reference(substr(link, 1, middle - 1), substr(link, middle + 2))
        text = after
    }
    return done text
}

function split_row(row, cells,    count, i) {
    gsub(/\\\|/, "\001", row)
    count = split(unlink(row), cells, "|")
    for (i = 2; i < count; i++) {
        gsub(/\001/, "|", cells[i])
        cells[i - 1] = trim(cells[i])
    }
    return count - 2
}

function print_row(row,    cells, count, i, text) {
    count = split_row(row, cells)
    for (i = 2; i <= count; i++) {
        if (cells[i] == "")
            continue
        if (text != "")
            text = text (text ~ /\.$/ ? " " : "; ")
        text = text (count > 2 && headings[i] !~ /^(meaning)?$/ ? "*" headings[i] ":* " : "") cells[i]
    }
    printf "%s\n: %s\n\n", cells[1], text
}

function print_name(    sentence, end) {
    end = index(lead " ", ". ")
    sentence = end ? substr(lead, 1, end - 1) : lead
    gsub(/`/, "", sentence)
    printf "# NAME\n\n%s - %s\n\n", name, trim(sentence)
    lead = end ? trim(substr(lead, end + 1)) : ""
    named = 1
}

/^```/ { fenced = !fenced }
fenced || /^(```|    )/ { print; next }
/^# / { next }
!named && !/^## / { lead = lead " " unlink($0); next }

/^## / {
    if (!named)
        print_name()
    print "# " toupper(substr($0, 4))
    if ($0 == "## Description" && lead != "")
        print "\n" lead
    next
}
/^###/ { print substr($0, 2); next }

/^\|/ {
    if (++row == 1)
        split_row($0, headings)
    else if (row > 2)
        print_row($0)
    next
}
{ row = 0; print unlink($0) }

END {
    if (name != "verbena")
        print "\n# SEE ALSO\n\n**verbena**(1), which says where *docs/* is installed."
}
