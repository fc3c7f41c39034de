/* Users' names in other formats, where they have to stay text. */
#pragma once

#include <stdio.h>

/* With its quotes. A spreadsheet takes it for no formula. */
void write_csv_cell(FILE *to, const char *text);
/* Between tags. What XML cannot hold, such as a path that is not UTF-8, becomes '?'. */
void write_xml_text(FILE *to, const char *text);
/* Inside a quoted label. */
void write_dot_text(FILE *to, const char *text);
